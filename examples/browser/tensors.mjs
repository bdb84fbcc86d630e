// Tensors by name: their safetensors files, their rows and their numbers.

// The type and the array for each safetensors dtype. A 16-bit float is read as its bits.
const TYPES = new Map([
  ["F64", ["float64", Float64Array]],
  ["F32", ["float32", Float32Array]],
  ["F16", ["float16", Uint16Array]],
  ["BF16", ["bfloat16", Uint16Array]],
  ["I64", ["int64", BigInt64Array]],
  ["I32", ["int32", Int32Array]],
  ["I16", ["int16", Int16Array]],
  ["I8", ["int8", Int8Array]],
  ["U64", ["uint64", BigUint64Array]],
  ["U32", ["uint32", Uint32Array]],
  ["U16", ["uint16", Uint16Array]],
  ["U8", ["uint8", Uint8Array]],
  ["BOOL", ["bool", Uint8Array]],
]);

const sizeOf = (dims) => dims.reduce((size, dim) => size * dim, 1);

/** An `ort.Tensor`. onnxruntime-web has no bfloat16, so that is a plain object with the same fields. */
export function tensorOf(ort, type, data, dims) {
  if (type === "bfloat16") return { type, data, dims, size: data.length };
  return new ort.Tensor(type, data, dims);
}

/** A Uint8Array on the bytes of an ArrayBuffer, or of a view of one. */
export function bytesOf(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  throw new TypeError(`expected a Uint8Array or an ArrayBuffer, and got ${source?.constructor?.name ?? source}`);
}

/** The tensors of a safetensors file, by name. */
export function readTensors(ort, bytes) {
  const { entries, body } = split(bytesOf(bytes));
  const tensors = [];
  for (const [name, { dtype, shape, data_offsets: offsets }] of Object.entries(entries)) {
    if (!TYPES.has(dtype)) throw new Error(`"${name}" has the type ${dtype}, which onnxruntime-web cannot take`);
    const [type, Elements] = TYPES.get(dtype);
    const [from, to] = offsets;
    if (to > body.length) throw new Error(`the file is cut short, and lacks the end of "${name}"`);
    if (from < 0 || to - from !== sizeOf(shape) * Elements.BYTES_PER_ELEMENT) {
      throw new Error(`"${name}" is ${type}[${shape}], which does not fill bytes ${from} to ${to}`);
    }
    // A copy is aligned, wherever the tensor lies in the file.
    const copy = new Uint8Array(body.subarray(from, to));
    tensors.push([name, tensorOf(ort, type, new Elements(copy.buffer), shape)]);
  }
  return Object.fromEntries(tensors);
}

/** A safetensors file is the length of a header, the header in JSON, and the body. */
function split(bytes) {
  try {
    const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    const end = 8 + Number(view.getBigUint64(0, true));
    const { __metadata__, ...entries } = JSON.parse(new TextDecoder().decode(bytes.subarray(8, end)));
    return { entries, body: bytes.subarray(end) };
  } catch (cause) {
    throw new Error("not a safetensors file, or one that is cut short", { cause });
  }
}

/** A safetensors file of these tensors, as a Blob. */
export function writeTensors(tensors) {
  // The widest elements come first, so that each tensor is aligned for a program that reads it in place.
  const sorted = Object.entries(tensors);
  sorted.sort(([, one], [, other]) => other.data.BYTES_PER_ELEMENT - one.data.BYTES_PER_ELEMENT);
  const entries = [];
  let end = 0;
  for (const [name, { type, dims, data }] of sorted) {
    const dtype = [...TYPES.keys()].find((key) => TYPES.get(key)[0] === type);
    if (!dtype) throw new Error(`"${name}" has the type ${type}, which a safetensors file cannot hold`);
    entries.push([name, { dtype, shape: dims, data_offsets: [end, end + data.byteLength] }]);
    end += data.byteLength;
  }
  const json = new TextEncoder().encode(JSON.stringify(Object.fromEntries(entries)));
  const header = new Uint8Array(8 * Math.ceil(json.length / 8)).fill(0x20);
  header.set(json);
  const body = sorted.map(([, { data }]) => bytesOf(data));
  return new Blob([BigUint64Array.of(BigInt(header.length)), header, ...body]);
}

/** `count` rows of each tensor from `first` on, or as many as are left. A scalar stays whole. */
export function rowsOf(ort, tensors, first, count) {
  function cut(tensor) {
    if (tensor.dims.length === 0) return tensor;
    const [rows, ...rest] = tensor.dims;
    const from = Math.min(first, rows);
    const to = Math.min(first + count, rows);
    const data = tensor.data.slice(from * sizeOf(rest), to * sizeOf(rest));
    return tensorOf(ort, tensor.type, data, [to - from, ...rest]);
  }
  return Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, cut(tensor)]));
}

/** Tensors that share no memory with these. */
export function copyOf(ort, tensors) {
  function copy(tensor) {
    if (!tensor?.dims) return tensor;
    // The slice of a Node Buffer is a view.
    const data = tensor.data instanceof Uint8Array ? new Uint8Array(tensor.data) : tensor.data.slice();
    return tensorOf(ort, tensor.type, data, [...tensor.dims]);
  }
  return Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, copy(tensor)]));
}

/** A tensor's values. Those of a 16-bit float come as a Float32Array, which holds them exactly. */
export function numbersOf({ type, data }) {
  if (type === "bfloat16") return new Float32Array(Uint32Array.from(data, (bits) => bits << 16).buffer);
  if (type !== "float16") return data;
  // `data` is a Float16Array where JavaScript has one, and holds the bits elsewhere.
  return Float32Array.from(new Uint16Array(data.buffer, data.byteOffset, data.length), fromFloat16);
}

function fromFloat16(bits) {
  const sign = bits & 0x8000 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = bits & 1023;
  if (exponent === 0) return sign * fraction * 2 ** -24;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (1024 + fraction) * 2 ** (exponent - 25);
}
