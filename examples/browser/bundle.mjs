// Training from an onnxbind bundle, in a browser or in Node.

const TYPES = {
  F32: ["float32", Float32Array],
  F64: ["float64", Float64Array],
  F16: ["float16", Uint16Array],
  I64: ["int64", BigInt64Array],
  I32: ["int32", Int32Array],
  I8: ["int8", Int8Array],
  U8: ["uint8", Uint8Array],
  BOOL: ["bool", Uint8Array],
};

/** The tensors of a safetensors file, by name. */
export function readTensors(ort, bytes) {
  const start = 8 + Number(new DataView(bytes.buffer, bytes.byteOffset).getBigUint64(0, true));
  const { __metadata__, ...entries } = JSON.parse(new TextDecoder().decode(bytes.subarray(8, start)));
  const read = ({ dtype, shape, data_offsets: [from, to] }) => {
    const [type, Elements] = TYPES[dtype];
    const aligned = Uint8Array.from(bytes.subarray(start + from, start + to));
    return new ort.Tensor(type, new Elements(aligned.buffer), shape);
  };
  return Object.fromEntries(Object.entries(entries).map(([name, entry]) => [name, read(entry)]));
}

/** A safetensors file of these tensors, as a Blob. */
export function writeTensors(tensors) {
  let end = 0;
  const describe = ({ type, dims, data }) => ({
    dtype: Object.keys(TYPES).find((key) => TYPES[key][0] === type),
    shape: dims,
    data_offsets: [end, (end += data.byteLength)],
  });
  const entries = Object.entries(tensors).map(([name, tensor]) => [name, describe(tensor)]);
  const header = new TextEncoder().encode(JSON.stringify(Object.fromEntries(entries)));
  return new Blob([BigUint64Array.of(BigInt(header.length)), header, ...Object.values(tensors).map((t) => t.data)]);
}

/** `count` rows of each tensor, from `first` on. */
export function rowsOf(ort, tensors, first, count) {
  const cut = ({ type, data, size, dims: [rows, ...rest] }) => {
    const [from, to] = [first, Math.min(first + count, rows)];
    return new ort.Tensor(type, data.slice((from * size) / rows, (to * size) / rows), [to - from, ...rest]);
  };
  return Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, cut(tensor)]));
}

/** `read` gives the bytes of one of the bundle's files, as a Uint8Array. */
export async function openBundle(ort, read) {
  const manifest = JSON.parse(new TextDecoder().decode(await read("manifest.json")));
  if (manifest.format !== 1) throw new Error(`bundle format ${manifest.format} is not supported`);
  const state = readTensors(ort, await read("state.safetensors"));
  const stepper = await ort.InferenceSession.create(await read("step.onnx"));
  let evaluator;
  const run = (session, given) => {
    const all = { ...state, ...given };
    return session.run(Object.fromEntries(session.inputNames.map((name) => [name, all[name]])));
  };
  return {
    state,
    /** One update of the weights. Gives the batch's loss. */
    async step(batch, rate = manifest.learning_rate) {
      const outputs = await run(stepper, { ...batch, learning_rate: new ort.Tensor("float32", [rate], []) });
      for (const [output, input] of Object.entries(manifest.state)) state[input] = outputs[output];
      return outputs.loss.data[0];
    },
    /** The loss and the model's own outputs. */
    async evaluate(batch) {
      evaluator ??= await ort.InferenceSession.create(await read("eval.onnx"));
      return run(evaluator, batch);
    },
  };
}
