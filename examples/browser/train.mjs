// node train.mjs BUNDLE STEPS: trains on BUNDLE/data.safetensors, prints each loss, and saves the state.
import { randomUUID } from "node:crypto";
import { readFile, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import * as ort from "onnxruntime-web";
import { openBundle, writeTensors } from "./bundle.mjs";

const STATE = "state.safetensors";
ort.env.wasm.numThreads = 1;

async function train(folder, steps) {
  const files = new Map();
  async function read(name) {
    files.set(name, await readFile(join(folder, name)));
    return files.get(name);
  }
  const bundle = await openBundle(ort, read);
  const batches = await bundle.batches("data.safetensors");
  for (let step = 0; step < steps; step++) {
    console.log(await bundle.step(batches[bundle.steps % batches.length]));
  }
  await bundle.check();
  if (steps > 0) await save(writeTensors(bundle.state), join(folder, STATE), files.get(STATE));
}

/** Replaces the file at `path` in one move, if it still has the bytes that it had `before`. */
async function save(blob, path, before) {
  const draft = `${path}.${randomUUID().slice(0, 8)}`;
  try {
    await writeFile(draft, blob.stream(), { flush: true });
  } catch (cause) {
    await rm(draft, { force: true });
    throw new Error(`${STATE} cannot be written: ${cause.message}`, { cause });
  }
  const now = await readFile(path).catch(() => before);
  if (!now.equals(before)) throw new Error(`another program has changed ${STATE}, so this run's state is in ${draft}`);
  await rename(draft, path);
}

const [folder, steps, ...others] = process.argv.slice(2);
if (!/^\d+$/.test(steps) || others.length > 0) {
  console.error("usage: node train.mjs BUNDLE STEPS, where STEPS is a whole number such as 200");
  process.exit(2);
}
try {
  await train(folder, Number(steps));
} catch (error) {
  console.error(`${folder}: ${error.message}\nThis run has not changed ${STATE}.`);
  process.exitCode = 1;
}
