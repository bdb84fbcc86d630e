// The script of index.html. `onnxbind bind` writes the two files named iris.
import * as ort from "onnxruntime-web";
import { COLUMNS, LABELS, Model } from "./iris.js";

const form = document.querySelector("form")!;
const result = document.querySelector("output")!;
const model = await Model.load(ort, "iris.tensors.onnx");

async function classify(): Promise<string> {
  const fields = new FormData(form);
  const data = Float32Array.from(COLUMNS.X, (name) => Number(fields.get(name)));
  const outputs = await model.run({ X: { data, dims: [1, 4] } });
  const scores = outputs.output_probability[0];
  return LABELS.output_probability
    .map((label) => `${label} ${scores.get(label)!.toFixed(2)}`)
    .join(", ");
}

form.onsubmit = async (event) => {
  event.preventDefault();
  result.value = await classify().catch((error: Error) => error.message);
};
form.querySelector("button")!.disabled = false;
