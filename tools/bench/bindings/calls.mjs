// Times generated bindings beside hand-written calls: `node calls.mjs RUNTIME`.
const ort = await import(process.argv[2]);
ort.env.wasm.numThreads = 1;

async function compare(name, file, rounds, calls, generated, handWritten) {
  const { Model } = await import(`./${name}.js`);
  const model = await Model.load(ort, file, { intraOpNumThreads: 1 });
  const best = [Infinity, Infinity];
  const contenders = [() => generated(model), () => handWritten(model.session)];
  for (let round = 0; round < rounds; round++) {
    for (const [place, call] of contenders.entries()) {
      const start = performance.now();
      for (let count = 0; count < calls; count++) await call();
      best[place] = Math.min(best[place], (performance.now() - start) / calls / 1000);
    }
  }
  console.log(name, ...best);
}

const data = Float32Array.of(1, -2, 3, -4, 5, -6);
await compare(
  "tiny", "tiny.onnx", 200, 300,
  async (model) => (await model.run({ x: { data, dims: [2, 3] } })).y.data,
  async (session) => (await session.run({ x: new ort.Tensor("float32", data, [2, 3]) })).y.data,
);

const ids = BigInt64Array.from({ length: 16 }, (_, index) => BigInt(1000 + index));
const ones = new BigInt64Array(16).fill(1n);
const zeros = new BigInt64Array(16);
const text = (wrap) => ({ input_ids: wrap(ids), attention_mask: wrap(ones), token_type_ids: wrap(zeros) });
await compare(
  "minilm", "minilm.onnx", 100, 2,
  async (model) => (await model.run(text((data) => ({ data, dims: [1, 16] })))).last_hidden_state.data,
  async (session) => (await session.run(text((data) => new ort.Tensor("int64", data, [1, 16])))).last_hidden_state.data,
);

const row = Float32Array.of(5.1, 3.5, 1.4, 0.2);
await compare(
  "iris", "iris.tensors.onnx", 200, 300,
  async (model) => (await model.run({ X: { data: row, dims: [1, 4] } })).output_probability[0],
  async (session) => (await session.run({ X: new ort.Tensor("float32", row, [1, 4]) })).output_probability.data,
);
