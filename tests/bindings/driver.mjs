// Runs the jobs of programs.py through their bindings: `node driver.mjs RUNTIME < requests.json`.
import { readFileSync, writeFileSync } from "node:fs";

const ort = await import(process.argv[2]);
ort.env.wasm.numThreads = 1;

function read(value) {
  if ("script" in value) return new Function("ort", `return ${value.script}`)(ort);
  if (value.items) return value.items.map(read);
  if (value.entries) return new Map(value.entries.map((entry) => entry.map(read)));
  if (value.texts) return { data: value.texts, dims: value.dims };
  // A view into a longer buffer, so that a binding which ignores the offset goes wrong.
  const bytes = Uint8Array.from(Buffer.from("ff".repeat(8) + value.hex, "hex"));
  return { data: new globalThis[value.array](bytes.buffer, 8), dims: value.dims };
}

function written(value) {
  if (value === undefined) return null;
  if (typeof value === "string") return value;
  if (typeof value === "number") return { number: Object.is(value, -0) ? "-0" : String(value) };
  if (typeof value === "bigint") return { bigint: String(value) };
  if (Array.isArray(value)) return { items: value.map(written) };
  if (value instanceof Map) return { entries: [...value].map((entry) => entry.map(written)) };
  const { data, dims } = value;
  if (Array.isArray(data)) return { texts: data, dims };
  const hex = Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("hex");
  return { array: data.constructor.name, hex, dims };
}

const values = (entries) => Object.fromEntries(entries.map(([name, value]) => [name, read(value)]));
const failed = (stage) => (error) => ({ stage, message: String(error?.message ?? error) });

async function answers(job) {
  const { Model } = await import(job.module);
  let model;
  try {
    model = await Model.load(ort, job.model, { logSeverityLevel: 4, intraOpNumThreads: 1 });
  } catch (error) {
    return [failed("load")(error)];
  }
  const target = job.stream ? model.stream() : model;
  const pending = [];
  for (const step of job.steps) {
    if (step.reset) target.reset();
    if (step.state) target.state = values(step.state);
    const outputs = step.inputs && target.run(values(step.inputs));
    pending.push(outputs?.then((each) => written(new Map(Object.entries(each))), failed("run")) ?? null);
    if (!job.stream) await pending.at(-1); // A stream must keep the order by itself.
  }
  const results = await Promise.all(pending);
  await model.release();
  return results;
}

const all = [];
for (const job of JSON.parse(readFileSync(0, "utf8"))) all.push(await answers(job));
writeFileSync("answers.json", JSON.stringify(all));
