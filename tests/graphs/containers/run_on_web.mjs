// node run_on_web.mjs FOLDER < JOBS: runs models on the onnxruntime-web that is installed in FOLDER.
// Each job has a model's path and requests of the Open Inference Protocol. It prints their responses.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const ort = createRequire(join(process.argv[2], "package.json"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;

const TYPES = { FP32: "float32", FP64: "float64", INT64: "int64", UINT8: "uint8", BOOL: "bool", BYTES: "string" };
const DATATYPES = Object.fromEntries(Object.entries(TYPES).map(([datatype, type]) => [type, datatype]));
const READERS = { bool: Boolean, string: String };

const responses = [];
for (const { model, requests } of JSON.parse(readFileSync(0, "utf8"))) {
  const session = await ort.InferenceSession.create(readFileSync(model));
  for (const { inputs } of requests) {
    const feeds = inputs.map(({ name, datatype, data, shape }) => [name, new ort.Tensor(TYPES[datatype], data, shape)]);
    const results = await session.run(Object.fromEntries(feeds));
    const outputs = Object.entries(results).map(([name, { type, data, dims }]) => ({
      name,
      datatype: DATATYPES[type],
      shape: dims,
      data: Array.from(data, (item) => (READERS[type] ?? Number)(item)),
    }));
    responses.push({ model_name: model, outputs });
  }
  await session.release();
}
console.log(JSON.stringify(responses));
