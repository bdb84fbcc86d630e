// One ONNX graph on onnxruntime-web, with checks of what it is fed.
import { withFloat32Twins } from "./bfloat16.mjs";
import { numbersOf, tensorOf } from "./tensors.mjs";

export async function openGraph(ort, bytes) {
  const { model, originals } = withFloat32Twins(bytes);
  const session = await ort.InferenceSession.create(model);
  const inputs = new Map();
  for (const { name, type, shape } of session.inputMetadata) {
    if (originals.has(name)) inputs.set(originals.get(name), { fedAs: name, type: "bfloat16", shape });
    else inputs.set(name, { fedAs: name, type, shape });
  }

  /** Throws unless `tensors` has these inputs, with their types and fixed sizes. */
  function check(tensors, names) {
    for (const name of names) {
      const { type, shape } = inputs.get(name);
      const tensor = tensors[name];
      if (!tensor) throw new Error(`"${name}" is missing`);
      const sizesFit = shape.every((size, axis) => typeof size !== "number" || size === tensor.dims[axis]);
      // An empty shape may also be an unknown one.
      const rankFits = shape.length === 0 || shape.length === tensor.dims.length;
      if (tensor.type !== type || !sizesFit || !rankFits) {
        throw new Error(`"${name}" must be ${type}[${shape}], and is ${tensor.type}[${tensor.dims}]`);
      }
    }
  }

  async function run(tensors) {
    check(tensors, inputs.keys());
    const feeds = {};
    for (const [name, { fedAs, type }] of inputs) {
      feeds[fedAs] = type === "bfloat16" ? widened(ort, tensors[name]) : tensors[name];
    }
    const outputs = {};
    for (const [name, tensor] of Object.entries(await session.run(feeds))) {
      if (originals.has(name)) outputs[originals.get(name)] = narrowed(ort, tensor);
      else outputs[name] = tensor;
    }
    return outputs;
  }

  const outputNames = session.outputNames.map((name) => originals.get(name) ?? name);
  const shapeOf = (name) => inputs.get(name)?.shape ?? [];
  return { inputNames: [...inputs.keys()], outputNames, shapeOf, check, run };
}

/** A tensor of 16-bit floats as float32. Any other stays as it is. */
export function widened(ort, tensor) {
  const numbers = numbersOf(tensor);
  return numbers === tensor.data ? tensor : new ort.Tensor("float32", numbers, tensor.dims);
}

/** The bfloat16 tensor of a twin, whose lower 16 bits are 0. */
function narrowed(ort, { data, dims }) {
  const words = new Uint32Array(data.buffer, data.byteOffset, data.length);
  return tensorOf(ort, "bfloat16", Uint16Array.from(words, (word) => word >>> 16), dims);
}
