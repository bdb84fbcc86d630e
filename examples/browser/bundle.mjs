// Training from an onnxbind bundle, in a browser or in Node.
import { openGraph, widened } from "./graph.mjs";
import { numbersOf, readTensors, rowsOf } from "./tensors.mjs";

export { readTensors, rowsOf, writeTensors } from "./tensors.mjs";

let lastTurn = Promise.resolve();

/** The runtime takes one call at a time, and a step needs the state that the step before it left. */
function inTurn(work) {
  const turn = lastTurn.then(work);
  lastTurn = turn.catch(() => {}); // Its caller gets the error, and the next turn still runs.
  return turn;
}

/** Starts the message of any error in `work` with `subject`. */
async function naming(subject, work) {
  try {
    return await work();
  } catch (cause) {
    throw new Error(`${subject}: ${cause.message ?? cause}`, { cause });
  }
}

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

/** `read` gives the bytes of one of the bundle's files, as a Uint8Array. Calls on the result run in order. */
export async function openBundle(ort, read) {
  const open = (file, parse) => naming(file, async () => parse(await read(file)));
  const manifest = await open("manifest.json", parseManifest);
  const stepper = await open("step.onnx", (bytes) => inTurn(() => openGraph(ort, bytes)));
  const given = [...manifest.batch, "learning_rate"];
  const stateNames = stepper.inputNames.filter((name) => !given.includes(name));
  const state = {};
  const countSteps = () => Number(state["optimizer/step"].data[0]);
  let evaluator;

  // Otherwise a part of the state would silently stay untrained.
  const replaced = stepper.outputNames.filter((name) => name !== "loss");
  for (const output of replaced) {
    if (!stateNames.includes(manifest.state[output])) throw new Error(`manifest.json: "state" lacks "${output}"`);
  }

  function load(bytes) {
    const tensors = readTensors(ort, bytes);
    stepper.check(tensors, stateNames);
    for (const output of replaced) {
      const name = manifest.state[output];
      if (hasDiverged(tensors[name], tensors[name])) throw new Error(`"${name}" holds NaN`);
    }
    Object.assign(state, tensors);
  }

  async function step(batch, rate) {
    const outputs = await stepper.run({ ...state, ...batch, learning_rate: new ort.Tensor("float32", [rate], []) });
    const [loss] = numbersOf(outputs.loss);
    if (!Number.isFinite(loss)) throw new Error(`the loss is ${loss}`);
    for (const output of replaced) {
      const name = manifest.state[output];
      if (hasDiverged(outputs[output], state[name])) throw new Error(`"${name}" would not be finite`);
    }
    for (const output of replaced) state[manifest.state[output]] = outputs[output];
    return loss;
  }

  async function evaluate(batch) {
    evaluator ??= await open("eval.onnx", (bytes) => openGraph(ort, bytes));
    const outputs = await naming("eval.onnx", () => evaluator.run({ ...state, ...batch }));
    return Object.fromEntries(Object.entries(outputs).map(([name, tensor]) => [name, widened(ort, tensor)]));
  }

  function cutUp(bytes, size) {
    const tensors = readTensors(ort, bytes);
    stepper.check(rowsOf(ort, tensors, 0, size), manifest.batch);
    const counts = new Set(manifest.batch.flatMap((name) => tensors[name].dims.slice(0, 1)));
    if (counts.size > 1) throw new Error(`its tensors differ in their numbers of rows: ${[...counts].join(", ")}`);
    const [rows = 1] = counts;
    if (rows === 0) throw new Error("it has no rows");
    const batches = [];
    for (let first = 0; first < rows; first += size) batches.push(rowsOf(ort, tensors, first, size));
    return batches;
  }

  await open("state.safetensors", load);
  return {
    /** The tensors of the last finished step, for `writeTensors`. */
    state,
    /** The number of finished steps, here and before. */
    get steps() {
      return countSteps();
    },
    /** One update of the weights. Gives the batch's loss. A step that fails or diverges throws and changes nothing. */
    step: (batch, rate = manifest.learning_rate) =>
      inTurn(() => naming(`step ${countSteps() + 1} failed`, () => step(batch, rate))),
    /** The loss and the model's own outputs. 16-bit floats come as float32. */
    evaluate: (batch) => inTurn(() => evaluate(batch)),
    /** Replaces the state by that in the bytes of a safetensors file, if all of it fits. */
    load: (bytes) => inTurn(() => load(bytes)),
    /** The rows of a safetensors file in the bundle's folder, in batches of `size`. */
    batches: (file, size) => open(file, (bytes) => cutUp(bytes, size)),
  };
}
