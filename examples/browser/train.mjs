// node train.mjs BUNDLE STEPS: trains on BUNDLE/data.safetensors, prints each loss, and saves the state.
import { readFile, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import * as ort from "onnxruntime-web";
import { openBundle, readTensors, rowsOf, writeTensors } from "./bundle.mjs";

const BATCH = 32;
const [folder, steps] = process.argv.slice(2);
ort.env.wasm.numThreads = 1;

const bundle = await openBundle(ort, (name) => readFile(join(folder, name)));
const data = readTensors(ort, await readFile(join(folder, "data.safetensors")));
const batches = Math.ceil(Object.values(data)[0].dims[0] / BATCH);
for (let step = 0; step < Number(steps); step++) {
  console.log(await bundle.step(rowsOf(ort, data, (step % batches) * BATCH, BATCH)));
}
const path = join(folder, "state.safetensors");
await writeFile(`${path}.new`, writeTensors(bundle.state).stream());
await rename(`${path}.new`, path);
