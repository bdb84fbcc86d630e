// Training from an onnxbind bundle, in a browser or in Node.
import { openGraph, widened } from "./graph.mjs";
import { bytesOf, copyOf, numbersOf, readTensors, rowsOf } from "./tensors.mjs";

export { readTensors, rowsOf, writeTensors } from "./tensors.mjs";

const BATCH = 32;
const MOST_GROWTH = 1000; // Of a batch's loss within a run. A loss below 1 counts as 1.

/** The training has blown up, so the steps before this error are suspect too. */
export class DivergenceError extends Error {}

let lastTurn = Promise.resolve();

/** The runtime takes one call at a time, and a step needs the state that the step before it left. */
function inTurn(work) {
  const turn = lastTurn.then(work);
  lastTurn = turn.catch(() => {}); // Its caller gets the error, and the next turn still runs.
  return turn;
}

/** Starts the message of any error in `work` with `subject`, and ends it with `note`. */
async function naming(subject, work, note = "") {
  try {
    return await work();
  } catch (cause) {
    const Kind = cause instanceof DivergenceError ? DivergenceError : Error;
    throw new Kind(`${subject}: ${cause.message ?? cause}${note}`, { cause });
  }
}

const shown = (value) => (typeof value === "string" ? `"${value}"` : value);

function parseManifest(bytes) {
  const manifest = JSON.parse(new TextDecoder().decode(bytes));
  if (manifest?.format !== 1) throw new Error(`bundle format ${manifest?.format} is not supported`);
  for (const key of ["state", "batch", "learning_rate"]) {
    if (manifest[key] == null) throw new Error(`"${key}" is missing`);
  }
  return manifest;
}

/** Whether `tensor` has a NaN, or an infinity that was not there `before`, as one in a mask is. */
function hasDiverged(tensor, before) {
  if (!tensor.type.includes("float")) return false;
  const numbers = numbersOf(tensor);
  if (numbers.every(Number.isFinite)) return false;
  const earlier = numbersOf(before);
  return numbers.some((number, at) => !Number.isFinite(number) && number !== earlier[at]);
}

const hasBlownUp = (loss, before) => !Number.isFinite(loss) || loss > MOST_GROWTH * Math.max(Math.abs(before), 1);

/** `read` gives the bytes of one of the bundle's files. Calls on the result run in order. */
export async function openBundle(ort, read) {
  const open = (file, parse) => naming(file, async () => parse(bytesOf(await read(file))));
  const manifest = await open("manifest.json", parseManifest);
  const stepper = await open("step.onnx", (bytes) => inTurn(() => openGraph(ort, bytes)));
  const given = [...manifest.batch, "learning_rate"];
  const stateNames = stepper.inputNames.filter((name) => !given.includes(name));
  const state = {};
  const countSteps = () => Number(state["optimizer/step"].data[0]);
  const fixedSize = manifest.batch.map((name) => stepper.shapeOf(name)[0]).find(Number.isInteger);
  const notes = new WeakMap(); // For each batch from a file, the rows that it has.
  let evaluator;
  let run; // Of the steps since the last load: the state at their start, and their first batch with its loss.

  // Otherwise a part of the state would silently stay untrained.
  const replaced = stepper.outputNames.filter((name) => name !== "loss");
  for (const output of replaced) {
    if (!stateNames.includes(manifest.state[output])) throw new Error(`manifest.json: "state" lacks "${output}"`);
  }

  function load(tensors) {
    stepper.check(tensors, stateNames);
    for (const output of replaced) {
      const name = manifest.state[output];
      if (hasDiverged(tensors[name], tensors[name])) throw new Error(`"${name}" holds NaN`);
    }
    Object.assign(state, tensors);
    run = undefined;
  }

  /** What a step from the state `from` would give. */
  async function tryStep(from, batch, rate = 0) {
    const outputs = await stepper.run({ ...from, ...batch, learning_rate: new ort.Tensor("float32", [rate], []) });
    return { outputs, loss: numbersOf(outputs.loss)[0] };
  }

  async function checkLoss(batch, loss) {
    if (run && hasBlownUp(loss, run.loss)) {
      const { loss: before } = await tryStep(run.start, batch); // The batch may just be a hard one.
      if (Number.isFinite(before) && hasBlownUp(loss, before)) {
        const change = `from ${before.toPrecision(3)} to ${loss.toPrecision(3)}`;
        throw new DivergenceError(`the training has diverged: the loss of a batch went ${change}`);
      }
    }
    if (!Number.isFinite(loss)) throw new Error(`the loss is ${loss}`);
  }

  async function step(batch, rate) {
    const isRate = typeof rate === "number" && rate >= 0;
    if (!isRate) throw new Error(`the rate must be a number from 0, and is ${shown(rate)}`);
    const { outputs, loss } = await tryStep(state, batch, rate);
    await checkLoss(batch, loss);
    for (const output of replaced) {
      const name = manifest.state[output];
      if (hasDiverged(outputs[output], state[name])) throw new DivergenceError(`"${name}" would not be finite`);
    }
    // A loss of 0 may be that of a batch whose labels are all ignored, which shows nothing about the weights.
    if (!run?.loss) run = { start: run?.start ?? { ...state }, batch, loss };
    for (const output of replaced) state[manifest.state[output]] = outputs[output];
    return loss;
  }

  async function check() {
    if (!run) return;
    const { loss } = await tryStep(state, run.batch);
    await checkLoss(run.batch, loss);
  }

  async function evaluate(batch) {
    evaluator ??= await open("eval.onnx", (bytes) => openGraph(ort, bytes));
    const outputs = await naming("eval.onnx", () => evaluator.run({ ...state, ...batch }));
    return Object.fromEntries(Object.entries(outputs).map(([name, tensor]) => [name, widened(ort, tensor)]));
  }

  function cutUp(file, bytes, size) {
    const tensors = readTensors(ort, bytes);
    const missing = manifest.batch.find((name) => !tensors[name]);
    if (missing) throw new Error(`"${missing}" is missing`);
    const counts = new Set(manifest.batch.flatMap((name) => tensors[name].dims.slice(0, 1)));
    if (counts.size > 1) throw new Error(`its tensors differ in their numbers of rows: ${[...counts].join(", ")}`);
    const [rows = 1] = counts;
    if (rows === 0) throw new Error("it has no rows");
    if (rows < fixedSize) throw new Error(`it has ${rows} rows, and the model takes batches of ${fixedSize}`);
    stepper.check(rowsOf(ort, tensors, 0, size), manifest.batch);
    // A model with a fixed batch size cannot take the rows that are left over.
    const end = fixedSize ? rows - (rows % size) : rows;
    const batches = [];
    for (let first = 0; first < end; first += size) {
      const batch = rowsOf(ort, tensors, first, size);
      notes.set(batch, ` (rows ${first} to ${Math.min(first + size, rows) - 1} of ${file})`);
      batches.push(batch);
    }
    return batches;
  }

  await open("state.safetensors", (bytes) => load(readTensors(ort, bytes)));
  // A call copies its arguments at once, since the caller may reuse them before its turn comes.
  return {
    /** The tensors of the last finished step, for `writeTensors`. */
    state,
    /** The number of finished steps, here and before. */
    get steps() {
      return countSteps();
    },
    /** One update of the weights. Gives the batch's loss. A step that fails or diverges throws and changes nothing. */
    async step(batch, rate = manifest.learning_rate) {
      const copy = copyOf(ort, batch);
      return inTurn(() => naming(`step ${countSteps() + 1} failed`, () => step(copy, rate), notes.get(batch)));
    },
    /** Throws if the last step has ruined the weights, which no step has run yet. Call it before you save. */
    check: () => inTurn(() => naming(`after step ${countSteps()}`, check)),
    /** The loss and the model's own outputs. 16-bit floats come as float32. */
    async evaluate(batch) {
      const copy = copyOf(ort, batch);
      return inTurn(() => evaluate(copy));
    },
    /** Replaces the state by that in the bytes of a safetensors file, if all of it fits. */
    async load(bytes) {
      const tensors = readTensors(ort, bytes);
      return inTurn(() => load(tensors));
    },
    /** The rows of a safetensors file in the bundle's folder, in batches of `size`. Infinity gives one batch. */
    async batches(file, size = fixedSize ?? BATCH) {
      const isWhole = Number.isInteger(size) || size === Infinity;
      if (!isWhole || size < 1) throw new Error(`the batch size must be a whole number from 1, and is ${shown(size)}`);
      if (fixedSize && size !== fixedSize) throw new Error(`the model takes batches of ${fixedSize}, not ${size}`);
      return open(file, (bytes) => cutUp(file, bytes, size));
    },
  };
}
