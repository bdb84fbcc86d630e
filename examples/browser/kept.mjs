// Keeps a bundle's training across reloads, and tells the reader what is kept.
import { writeTensors } from "./bundle.mjs";
import { fingerprint, forget, keep, keptRuns } from "./store.mjs";

const element = (id) => document.getElementById(id);

function tell(text) {
  // A screen reader would repeat it at every step.
  if (element("kept").textContent !== text) element("kept").textContent = text;
}

function download(blob) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = "state.safetensors";
  link.click();
}

/** Lists a run that began with other files than the server has now. */
function offer(run) {
  const item = element("earlier-run").content.firstElementChild.cloneNode(true);
  item.querySelector(".steps").textContent = run.steps;
  item.querySelector(".save").onclick = () => download(new Blob([run.state]));
  item.querySelector(".discard").onclick = async () => {
    if (!confirm(`Discard the earlier state of ${run.steps} steps?`)) return;
    await forget(run.start);
    item.remove();
    element("train").focus();
  };
  element("earlier").append(item);
}

/** `graph` and `state` are the bytes of the server's step.onnx and state.safetensors. */
export async function keepTraining(bundle, graph, state) {
  const start = fingerprint(graph, state);
  const losses = [];
  let isUnsaved = false;

  function warn(error) {
    tell(`This browser cannot keep the training (${error?.name ?? "AbortError"}). Save the state before you leave.`);
  }

  /** Takes the kept state if it has more steps, as after a reload or training in another tab. */
  async function catchUp() {
    const runs = await keptRuns().catch(warn);
    const run = runs?.find((each) => each.start === start);
    if (!run || run.steps <= bundle.steps) return;
    await bundle.load(run.state).catch((cause) => {
      throw new Error(`The state in this browser is damaged: ${cause.message}. Start over to drop it.`, { cause });
    });
    losses.length = 0;
    for (const loss of run.losses) losses.push(loss);
    tell(`Restored the state of ${run.steps} steps that this browser has kept.`);
  }

  /** Keeps the step that has just given `loss`. */
  async function record(loss) {
    losses.push(loss);
    const bytes = new Uint8Array(await writeTensors(bundle.state).arrayBuffer());
    try {
      await keep({ start, steps: bundle.steps, state: bytes, losses });
      isUnsaved = false;
      tell("This browser keeps every step, so a reload loses nothing.");
    } catch (error) {
      isUnsaved = true;
      warn(error);
    }
  }

  element("save").onclick = () => {
    download(writeTensors(bundle.state));
    isUnsaved = false;
  };
  element("reset").onclick = async () => {
    if (!confirm("Drop this browser's training, and go back to bundle/state.safetensors?")) return;
    await forget(start).catch(warn);
    isUnsaved = false;
    location.reload();
  };
  element("reset").disabled = false;
  addEventListener("beforeunload", (event) => {
    if (isUnsaved) event.preventDefault();
  });

  for (const run of await keptRuns().catch(() => [])) {
    const isServed = fingerprint(run.state) === fingerprint(state);
    if (run.start !== start && !isServed) offer(run);
  }
  return { losses, catchUp, record };
}
