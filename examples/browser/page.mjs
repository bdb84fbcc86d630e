// The page: it trains, plots the loss and reads the pad.
import { openBundle } from "./bundle.mjs";
import { keepTraining } from "./kept.mjs";
import * as pad from "./pad.mjs";

const BATCH = 32;
const EPOCHS = 6;
const element = (id) => document.getElementById(id);
const best = (scores) => scores.indexOf(Math.max(...scores));

function showError(error) {
  element("status").textContent = error.message ?? error;
}
addEventListener("unhandledrejection", (event) => showError(event.reason));
addEventListener("error", (event) => showError(event.error ?? event));

const files = new Map();

async function read(name) {
  // The cache tells files apart only by the second in which they were written.
  const response = await fetch(`bundle/${name}`, { cache: "no-store" });
  if (response.status === 404) throw new Error("it is missing. Run: python ../digits.py bundle");
  if (!response.ok) throw new Error(`the server answered with status ${response.status}`);
  if (response.headers.get("Content-Type")?.includes("html")) throw new Error("the server sent a web page instead");
  files.set(name, new Uint8Array(await response.arrayBuffer()));
  return files.get(name);
}

const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs").catch((cause) => {
  throw new Error("node_modules/onnxruntime-web is missing or damaged. Run: npm install", { cause });
});
ort.env.wasm.numThreads = 1;
const bundle = await openBundle(ort, read);
const batches = await bundle.batches("data.safetensors", BATCH);
const [heldOut] = await bundle.batches("held-out.safetensors", Infinity);
const kept = await keepTraining(bundle, files.get("step.onnx"), files.get("state.safetensors"));

async function logitsOf(batch) {
  const { logits } = await bundle.evaluate(batch);
  if (!logits || !batch.image) throw new Error('eval.onnx: this page needs a network from "image" to "logits"');
  return logits.data;
}

async function showProgress() {
  const logits = await logitsOf(heldOut);
  const isRight = (label, row) => best(logits.slice(10 * row, 10 * row + 10)) === Number(label);
  const share = (100 * heldOut.labels.data.filter(isRight).length) / heldOut.labels.size;
  element("status").textContent = `After ${bundle.steps} steps it reads ${share.toFixed(1)}% of unseen digits.`;
  plot();
  await guess();
}

function plot() {
  const across = 370 / Math.max(kept.losses.length, batches.length * EPOCHS);
  const points = kept.losses.map((loss, at) => `${30 + at * across},${200 - 76 * loss}`);
  element("plot").setAttribute("points", points.join(" "));
}

let isTraining = false;
let shouldPause = false;

async function train() {
  for (let left = batches.length * EPOCHS; left > 0 && !shouldPause; left--) {
    await kept.record(await bundle.step(batches[bundle.steps % batches.length]));
    plot();
    if (bundle.steps % 15 === 0) await showProgress();
    await new Promise((resume) => setTimeout(resume)); // The page paints and takes clicks.
  }
  await showProgress();
}

function setTraining(value) {
  isTraining = value;
  shouldPause = false;
  element("reset").disabled = isTraining;
  const invitation = bundle.steps > 0 ? "Train more" : "Train";
  element("train").textContent = isTraining ? "Pause" : invitation;
}

element("train").onclick = async () => {
  if (isTraining) {
    shouldPause = true;
    return;
  }
  setTraining(true);
  try {
    await kept.catchUp();
    await kept.attempt(train);
  } catch (error) {
    showError(error);
    plot();
  }
  setTraining(false);
};

const meters = [];
for (let digit = 0; digit < 10; digit++) {
  const item = document.createElement("li");
  const meter = document.createElement("meter");
  meter.ariaLabel = `How likely ${digit} is`;
  item.append(digit, meter);
  element("scores").append(item);
  meters.push(meter);
}

async function guess() {
  const image = pad.drawing();
  if (!image) return;
  // The evaluation graph also computes a loss, so it needs a label. Any will do.
  const labels = new ort.Tensor("int64", [0n], [1]);
  const logits = await logitsOf({ image: new ort.Tensor(image, [1, 1, 8, 8]), labels });
  const odds = logits.map((logit) => Math.exp(logit - Math.max(...logits)));
  const total = odds.reduce((sum, each) => sum + each);
  if (Number.isNaN(total)) {
    element("guess").textContent = "It cannot read this, since its scores are not finite.";
    return;
  }
  for (const [digit, meter] of meters.entries()) meter.value = odds[digit] / total;
  element("guess").textContent = `It reads a ${best(odds)}, and is ${Math.round(100 / total)}% sure.`;
}

let example = -1;
element("pad").onpointerup = guess;
element("example").onclick = async () => {
  example = (example + 1) % heldOut.labels.size;
  pad.show(heldOut.image.data.subarray(64 * example, 64 * example + 64));
  await guess();
};
element("clear").onclick = () => {
  pad.clear();
  for (const meter of meters) meter.value = 0;
  element("guess").textContent = "Draw another.";
};

await kept.catchUp();
await showProgress();
setTraining(false);
element("train").disabled = false;
element("save").disabled = false;
