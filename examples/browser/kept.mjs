// Keeps a bundle's training across reloads, and tells the reader what is kept.
import { DivergenceError, writeTensors } from "./bundle.mjs";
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

  async function currentRun() {
    const bytes = new Uint8Array(await writeTensors(bundle.state).arrayBuffer());
    return { start, steps: bundle.steps, state: bytes, losses: [...losses] };
  }

  async function store(run, reached) {
    try {
      await keep(run, reached);
      isUnsaved = false;
      tell("This browser keeps every step, so a reload loses nothing.");
    } catch (error) {
      isUnsaved = true;
      warn(error);
    }
  }

  /** Keeps the step that has just given `loss`, if its weights are sound. */
  async function record(loss) {
    await bundle.check();
    losses.push(loss);
    await store(await currentRun());
  }

  /** Runs `train`. If it diverges, all of its steps are undone, since a loss can grow for long before that shows. */
  async function attempt(train) {
    const before = await currentRun();
    try {
      await train();
    } catch (cause) {
      if (!(cause instanceof DivergenceError)) throw cause;
      const recorded = losses.splice(before.losses.length).length;
      await bundle.load(before.state);
      if (recorded > 0) await store(before, before.steps + recorded);
      throw new Error(`${cause.message}. The state is back at ${before.steps} steps.`, { cause });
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
    if (run.start !== start && !isServed && run.losses.length > 0) offer(run);
  }
  return { losses, catchUp, record, attempt };
}
