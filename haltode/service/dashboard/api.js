// Talking to the server: requests, polling, downloads, and a job's records without gaps.

import { inPageWords } from "./advice.js";
import { NO_ANSWER, pause, reportTrouble, send, token } from "./connection.js";

const PAGE = 10000;
const NO_SUCH_JOB = 4404;
const QUIET_SOCKET = 15000; // Milliseconds, after which a websocket may have died unnoticed.
const WORKS_ON_A_FILE = /^datasets\/\w+\/|\/predict\b/;
const SLOWEST_UPLOAD = 20000; // bytes a second

export class Refusal extends Error {
  constructor(status, problems) {
    super(problems.map((p) => (p.field ? `${p.field}: ${p.msg}` : p.msg)).join("\n"));
    Object.assign(this, { status, problems, transient: status === 0 || status >= 500 });
  }
}

const noAnswer = () => new Refusal(0, [{ msg: `${NO_ANSWER} Try again in a moment.` }]);

async function refusalIn({ status, body }, path) {
  const { detail } = (await parse(body).catch(() => null)) ?? {};
  const advice = status === 413 ? "A proxy found the file too large." : "Try again in a moment.";
  const msg = detail ?? `The server answered ${status}. ${advice}`;
  const problems = Array.isArray(detail) ? detail : [{ msg }];
  return new Refusal(
    status,
    problems.map((problem) => inPageWords(problem, WORKS_ON_A_FILE.test(path))),
  );
}

// How long the server may be silent before a request is given up.
function secondsFor(path, { method, body }) {
  if (body instanceof Blob) return 300 + body.size / SLOWEST_UPLOAD;
  const namesAFile = /\bpath\b/.test(body ?? ""); // The server reads it, to check such a config.
  if (namesAFile || WORKS_ON_A_FILE.test(path)) return 300;
  return method ? 30 : 10;
}

// Gives the body of the reply, or throws a `Refusal`.
async function request(path, options = {}) {
  const headers = {
    ...options.headers,
    ...(token.get() && { Authorization: `Bearer ${token.get()}` }),
  };
  const reply = await send(`v1/${path}`, secondsFor(path, options), { ...options, headers });
  if (!reply) throw noAnswer();
  if (reply.ok) return reply.body;
  if (reply.status === 401) dispatchEvent(new Event("unauthorized"));
  throw await refusalIn(reply, path);
}

const parse = async (blob) => JSON.parse(await blob.text());

async function json(path, options) {
  const body = await request(path, options);
  const found = await parse(body).catch(() => {
    throw new Refusal(0, [{ msg: "The server's answer was cut short. Try again." }]);
  });
  options.signal?.throwIfAborted();
  return found;
}

export const get = (path, signal) => json(path, { signal });
export const post = (path, body, options) => json(path, { method: "POST", body, ...options });
// With the same key, submitting again after a lost reply makes no second job.
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
export const create = (path, text, key) =>
  post(path, text, { headers: { "Idempotency-Key": key } });
export const remove = (path) => request(path, { method: "DELETE" });

// Whether the server takes this token. Asking changes nothing in this tab or in another.
export async function accepts(candidate) {
  const headers = { Authorization: `Bearer ${candidate}` };
  const reply = await send("v1/workers", 10, { headers });
  if (!reply) throw noAnswer();
  if (!reply.ok && reply.status !== 401) throw await refusalIn(reply, "workers");
  return reply.ok;
}

// Downloads through `fetch`, since a plain link could not send the token.
export async function download(path, name, options) {
  const href = URL.createObjectURL(await request(path, options));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// Retries a task after transient failures, under the banner, until it succeeds or the page is left.
export async function retrying(signal, task) {
  const attempts = Symbol();
  try {
    for (;;) {
      try {
        return await task();
      } catch (error) {
        if (!error.transient) throw error;
        reportTrouble(attempts, error.message.replace(/ Try again.*$/, ""));
      }
      await pause(1000);
      signal.throwIfAborted();
    }
  } finally {
    reportTrouble(attempts, null);
  }
}

// Runs a page's repeated task ahead of its turn. If it fails, so will that turn, which says so.
export const early = (task) => task().catch(() => {});

// For `catch`: gives null in place of something that has been deleted.
export const unlessDeleted = (error) => (error.status === 404 ? null : Promise.reject(error));

// Runs a task again and again while the page is on view.
export async function every(milliseconds, signal, task) {
  const unlessLeft = (error) => signal.aborted || Promise.reject(error);
  for (let first = true; !signal.aborted; first = false) {
    if (first || !document.hidden) await retrying(signal, task).catch(unlessLeft);
    await pause(milliseconds);
  }
}

// Gives `track` every record that follows its `seq`, until the job ends.
export async function follow(id, track, signal) {
  for (;;) {
    // Pages catch up far faster than a message for each record would.
    const fetchPage = () => get(`jobs/${id}/metrics?after=${track.seq}&limit=${PAGE}`, signal);
    const page = await retrying(signal, fetchPage);
    page.forEach((record) => track.add(record));
    if (page.length === PAGE) continue;
    const code = await listen(id, track, signal);
    if (code === 1000 || code === NO_SUCH_JOB || signal.aborted) return;
    await pause(1000);
  }
}

function listen(id, track, signal) {
  const address = new URL(`v1/jobs/${id}/stream?after=${track.seq}`, document.baseURI);
  address.protocol = address.protocol.replace("http", "ws");
  const bytes = [...new TextEncoder().encode(token.get() ?? "")];
  const hex = bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("");
  const socket = new WebSocket(address, ["haltode", `bearer.${hex}`]);
  return new Promise((done) => {
    let quiet = setTimeout(end, QUIET_SOCKET);

    function end(event) {
      clearTimeout(quiet);
      signal.removeEventListener("abort", end);
      socket.close();
      done(event?.code);
    }

    signal.addEventListener("abort", end);
    socket.onclose = end;
    socket.onmessage = (message) => {
      clearTimeout(quiet);
      quiet = setTimeout(end, QUIET_SOCKET);
      track.add(JSON.parse(message.data));
    };
  });
}
