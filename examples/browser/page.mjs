import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { openBundle, readTensors, rowsOf, writeTensors } from "./bundle.mjs";

const BATCH = 32;
const EPOCHS = 6;
const element = (id) => document.getElementById(id);
const pen = element("pad").getContext("2d", { willReadFrequently: true });
const losses = [];
let isTraining = false;
let queue = Promise.resolve();

// The runtime takes one call at a time.
const inTurn = (work) => (queue = queue.then(work));
const showError = (error) => (element("status").textContent = `${error}`);
addEventListener("unhandledrejection", (event) => showError(event.reason));
addEventListener("error", (event) => showError(event.message));

async function read(name) {
  const response = await fetch(`bundle/${name}`);
  if (!response.ok) throw new Error(`bundle/${name} is missing. Run: python ../digits.py bundle`);
  return new Uint8Array(await response.arrayBuffer());
}

ort.env.wasm.numThreads = 1;
const bundle = await openBundle(ort, read);
const data = readTensors(ort, await read("data.safetensors"));
const heldOut = readTensors(ort, await read("held-out.safetensors"));
const batches = Math.ceil(data.labels.size / BATCH);
const best = (scores) => scores.indexOf(Math.max(...scores));

async function showProgress() {
  const { logits } = await inTurn(() => bundle.evaluate(heldOut));
  const isRight = (label, row) => best(logits.data.slice(10 * row, 10 * row + 10)) === Number(label);
  const share = (100 * heldOut.labels.data.filter(isRight).length) / heldOut.labels.size;
  element("status").textContent = `After ${losses.length} steps it reads ${share.toFixed(1)}% of unseen digits.`;
  await guess();
}

function plot() {
  const across = 370 / Math.max(losses.length, batches * EPOCHS);
  element("plot").setAttribute("points", losses.map((loss, at) => [30 + at * across, 200 - 76 * loss]).join(" "));
}

async function train() {
  isTraining = !isTraining;
  if (!isTraining) return;
  element("train").textContent = "Pause";
  for (let left = batches * EPOCHS; left && isTraining; left--) {
    losses.push(await inTurn(() => bundle.step(rowsOf(ort, data, (losses.length % batches) * BATCH, BATCH))));
    plot();
    if (losses.length % 15 === 0) await showProgress();
    await new Promise((resume) => setTimeout(resume));
  }
  isTraining = false;
  await showProgress();
  element("train").textContent = "Train more";
}

/** The drawing as 8x8 shares of ink, framed as the data set's digits are: full height, and centred. */
function drawing() {
  const { data: pixels, width } = pen.getImageData(0, 0, pen.canvas.width, pen.canvas.height);
  const ink = [];
  for (let at = 0; at < width * width; at++) if (pixels[4 * at + 3] > 127) ink.push([at % width, (at / width) | 0]);
  if (!ink.length) return null;
  const ends = (axis) => ink.reduce(([a, b], dot) => [Math.min(a, dot[axis]), Math.max(b, dot[axis] + 1)], [width, 0]);
  const [[left, right], [top, bottom]] = [ends(0), ends(1)];
  const high = Math.max(bottom - top, 8) / 8;
  const wide = Math.max(high, (right - left) / 6);
  const image = new Float32Array(64);
  for (const [x, y] of ink) image[8 * (((y - top) / high) | 0) + ((4 + (x - (left + right) / 2) / wide) | 0)]++;
  const most = Math.max(...image);
  return image.map((count) => count / most);
}

async function guess() {
  const image = drawing();
  if (!image) return;
  // The evaluation graph also computes a loss, so it needs a label. Any will do.
  const batch = { image: new ort.Tensor(image, [1, 1, 8, 8]), labels: new ort.Tensor("int64", [0n], [1]) };
  const logits = (await inTurn(() => bundle.evaluate(batch))).logits.data;
  const odds = logits.map((logit) => Math.exp(logit - Math.max(...logits)));
  const total = odds.reduce((a, b) => a + b);
  meters.forEach((meter, digit) => (meter.value = odds[digit] / total));
  element("guess").textContent = `It reads a ${best(odds)}, and is ${Math.round(100 / total)}% sure.`;
}

const meters = Array.from({ length: 10 }, (_, digit) => {
  const [item, meter] = ["li", "meter"].map((tag) => document.createElement(tag));
  meter.ariaLabel = `How likely ${digit} is`;
  item.append(digit, meter);
  element("scores").append(item);
  return meter;
});

Object.assign(pen, { lineWidth: 26, lineCap: "round", lineJoin: "round", strokeStyle: "white" });
pen.canvas.onpointerdown = (event) => {
  pen.canvas.setPointerCapture(event.pointerId);
  pen.beginPath();
  pen.moveTo(event.offsetX, event.offsetY);
};
pen.canvas.onpointermove = (event) => {
  if (!pen.canvas.hasPointerCapture(event.pointerId)) return;
  pen.lineTo(event.offsetX, event.offsetY);
  pen.stroke();
};
pen.canvas.onpointerup = guess;
element("clear").onclick = () => {
  pen.clearRect(0, 0, pen.canvas.width, pen.canvas.height);
  meters.forEach((meter) => (meter.value = 0));
  element("guess").textContent = "Draw another.";
};
element("train").onclick = train;
element("save").onclick = () => {
  const href = URL.createObjectURL(writeTensors(bundle.state));
  Object.assign(document.createElement("a"), { href, download: "state.safetensors" }).click();
};
await showProgress();
element("train").disabled = element("save").disabled = false;
