// The runs that this browser keeps, in IndexedDB. A run is { start, steps, state, losses }.
// `start` stands for the files that it began with. Runs with one start take the same steps, so a run with more
// steps includes any with fewer, and tabs need no lock.

/** A short name for the contents of these byte arrays: FNV-1a, as crypto.subtle is missing on plain HTTP. */
export function fingerprint(...files) {
  const hashes = [];
  for (const bytes of files) {
    let hash = 0x811c9dc5;
    for (const byte of bytes) hash = Math.imul(hash ^ byte, 0x01000193);
    hashes.push(hash);
  }
  return hashes.join(" ");
}

/** Gives the result of the request that `work` makes, once the transaction is complete. */
async function transact(mode, work) {
  const database = await new Promise((resolve, reject) => {
    const opening = indexedDB.open("onnxbind-digits");
    opening.onupgradeneeded = () => opening.result.createObjectStore("runs", { keyPath: "start" });
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  return new Promise((resolve, reject) => {
    const transaction = database.transaction("runs", mode);
    database.close(); // It waits for the transaction.
    const request = work(transaction.objectStore("runs"));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const keptRuns = () => transact("readonly", (runs) => runs.getAll());

export const forget = (start) => transact("readwrite", (runs) => runs.delete(start));

/** Keeps `run`, unless another tab has come further than `reached` steps. */
export function keep(run, reached = run.steps - 1) {
  return transact("readwrite", (runs) => {
    const kept = runs.get(run.start);
    kept.onsuccess = () => {
      if (!kept.result || kept.result.steps <= reached) runs.put(run);
    };
    return kept;
  });
}
