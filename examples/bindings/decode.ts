// Feeds two tokens to a language model, one step at a time. `onnxbind bind` writes decoder.ts.
import * as ort from "onnxruntime-node";
import { Model } from "./decoder.js";

const stream = (await Model.load(ort, "decoder.onnx")).stream();
for (const [step, token] of [3n, 1n].entries()) {
  const mask = new BigInt64Array(step + 1).fill(1n);
  const { logits } = await stream.run({
    input_ids: { data: BigInt64Array.of(token), dims: [1, 1] },
    attention_mask: { data: mask, dims: [1, mask.length] },
  });
  console.log(logits.dims, stream.state["past_key_values.0.key"]?.dims);
}
