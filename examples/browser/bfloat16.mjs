// onnxruntime-web computes with bfloat16, but refuses it as an input or output. So each such value gets a
// float32 twin and a Cast. This edits the model's protobuf, and the numbers are those of onnx.proto.

const MODEL = { graph: 7 };
const GRAPH = { node: 1, input: 11, output: 12 };
const VALUE = { name: 1, type: 2 };
const NODE = { input: 1, output: 2, opType: 4, attribute: 5 };
const ATTRIBUTE = { name: 1, integer: 3, type: 20 };
const TENSOR_TYPE = 1;
const ELEMENT_TYPE = 1;
const FLOAT = 1;
const BFLOAT16 = 16;
const INTEGER_ATTRIBUTE = 2;
const REFUSED = {
  14: "complex64",
  15: "complex128",
  17: "float8e4m3fn",
  18: "float8e4m3fnuz",
  19: "float8e5m2",
  20: "float8e5m2fnuz",
};

/** The model with twins at its boundary, and a map from each twin's name to that of its bfloat16 value. */
export function withFloat32Twins(model) {
  const originals = new Map();
  const graph = [];
  for (const { number, value, whole } of fieldsOf(valueAt(model, MODEL.graph) ?? [])) {
    const { name, type } = number === GRAPH.input || number === GRAPH.output ? describe(value) : {};
    if (type in REFUSED) throw new Error(`"${name}" has the type ${REFUSED[type]}, which onnxruntime-web cannot take`);
    if (type !== BFLOAT16) {
      graph.push(whole);
      continue;
    }
    const twin = `${name}/float32/${originals.size}`;
    originals.set(twin, name);
    // A later field overrides an earlier one, so the shape stays.
    const float = message(VALUE.type, message(TENSOR_TYPE, integer(ELEMENT_TYPE, FLOAT)));
    graph.push(message(number, value, text(VALUE.name, twin), float));
    graph.push(number === GRAPH.input ? cast(twin, name, BFLOAT16) : cast(name, twin, FLOAT));
  }
  if (originals.size === 0) return { model, originals };
  const others = fieldsOf(model).filter(({ number }) => number !== MODEL.graph);
  return { model: joined([...others.map(({ whole }) => whole), message(MODEL.graph, joined(graph))]), originals };
}

function describe(value) {
  const name = new TextDecoder().decode(valueAt(value, VALUE.name));
  return { name, type: valueAt(value, VALUE.type, TENSOR_TYPE, ELEMENT_TYPE) };
}

function cast(input, output, type) {
  const to = [text(ATTRIBUTE.name, "to"), integer(ATTRIBUTE.integer, type), integer(ATTRIBUTE.type, INTEGER_ATTRIBUTE)];
  const ends = [text(NODE.input, input), text(NODE.output, output)];
  return message(GRAPH.node, ...ends, text(NODE.opType, "Cast"), message(NODE.attribute, ...to));
}

/** The fields of a message. In those that are read here, each is an integer or has a length. */
function fieldsOf(bytes) {
  let at = 0;
  function readVarint() {
    const byte = bytes[at++];
    return byte >= 128 ? byte - 128 + 128 * readVarint() : byte;
  }
  const fields = [];
  while (at < bytes.length) {
    const start = at;
    const tag = readVarint();
    let value = readVarint();
    if (tag % 8 === 2) {
      at += value;
      value = bytes.subarray(at - value, at);
    }
    fields.push({ number: tag >> 3, value, whole: bytes.subarray(start, at) });
  }
  return fields;
}

function valueAt(bytes, number, ...deeper) {
  const value = fieldsOf(bytes).find((field) => field.number === number)?.value;
  return value && deeper.length ? valueAt(value, ...deeper) : value;
}

const varint = (value) => (value < 128 ? [value] : [128 + (value % 128), ...varint(Math.floor(value / 128))]);
const integer = (number, value) => [...varint(8 * number), ...varint(value)];
const text = (number, value) => message(number, new TextEncoder().encode(value));

function message(number, ...parts) {
  const body = joined(parts);
  return joined([varint(8 * number + 2), varint(body.length), body]);
}

function joined(parts) {
  const bytes = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
  let at = 0;
  for (const part of parts) {
    bytes.set(part, at);
    at += part.length;
  }
  return bytes;
}
