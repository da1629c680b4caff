// Whether the server answers, and the token that this browser sends it.

const TOKEN = "haltode-token";
const PATIENCE = 5000; // Milliseconds without any answer, after which the server may be frozen.
const GATEWAY_ERRORS = [502, 503, 504];

export const NO_ANSWER = "The server does not answer.";

const banner = document.querySelector("#offline");
const troubles = new Map();

// All tabs share it. They hear of a change through the window's `storage` event.
export const token = {
  get: () => localStorage.getItem(TOKEN),
  set: (value) => (value ? localStorage.setItem(TOKEN, value) : localStorage.removeItem(TOKEN)),
  changedIn: (event) => event.key === TOKEN,
};

export const pause = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

// The banner shows while anything has trouble with the server. No `text` means that it is over.
export function reportTrouble(who, text) {
  if (text) troubles.set(who, text);
  else troubles.delete(who);
  const [first] = troubles.values();
  banner.hidden = !first;
  banner.textContent = first ? `${first} This page keeps trying…` : "";
}

// How often in a row each address has timed out. Its time doubles, in case it is merely slow.
const timeOuts = new Map();

// Fetches a whole reply, with its `body` as a blob. Gives null if there is none, or if the server
// is silent for `seconds`, before the reply or in the middle of it.
export async function send(address, seconds, { signal, ...options } = {}) {
  const earlier = timeOuts.get(address) ?? 0;
  const silence = new AbortController();
  let deadline;

  function putOffDeadline() {
    clearTimeout(deadline);
    deadline = setTimeout(() => silence.abort(), 1000 * seconds * 2 ** Math.min(earlier, 4));
  }

  async function exchange() {
    const either = AbortSignal.any([silence.signal, signal].filter(Boolean));
    const response = await fetch(address, { ...options, signal: either });
    const chunks = await chunksOf(response, putOffDeadline);
    const body = new Blob(chunks, { type: response.headers.get("Content-Type") ?? "" });
    return { ok: response.ok, status: response.status, body };
  }

  const suspicion = setTimeout(probe, PATIENCE);
  putOffDeadline();
  const reply = await exchange().catch(() => null);
  clearTimeout(suspicion);
  clearTimeout(deadline);
  signal?.throwIfAborted();
  if (silence.signal.aborted) timeOuts.set(address, earlier + 1);
  else timeOuts.delete(address);
  if (!reply || GATEWAY_ERRORS.includes(reply.status)) probe();
  return reply;
}

async function chunksOf(response, onChunk) {
  const reader = response.body?.getReader();
  const chunks = [];
  while (reader) {
    const { done, value } = await reader.read();
    if (done) break;
    chunks.push(value);
    onChunk();
  }
  return chunks;
}

const isUp = () =>
  fetch("healthz", { signal: AbortSignal.timeout(PATIENCE / 2) }).then(
    (response) => response.ok,
    () => false,
  );

// Finds out whether the server is down. If so, the window gets a `reconnected` event on its return.
let probing = false;
async function probe() {
  if (probing) return;
  probing = true;
  while (!(await isUp())) {
    reportTrouble(probe, NO_ANSWER);
    await pause(1000);
  }
  probing = false;
  if (!troubles.has(probe)) return;
  reportTrouble(probe, null);
  dispatchEvent(new Event("reconnected"));
}
