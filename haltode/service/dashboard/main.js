// Shows the page that the address names, or asks for the token.

import { accepts } from "./api.js";
import { comparePage } from "./compare.js";
import { token } from "./connection.js";
import { attempt, fill, h } from "./dom.js";
import { editorPage } from "./editor.js";
import { jobPage } from "./job.js";
import { jobList } from "./jobs.js";
import { sweepList } from "./lists.js";
import { keepPlace } from "./place.js";
import { sweepPage } from "./sweep.js";
import { uploadPage } from "./upload.js";
import { uploadsPage } from "./uploads.js";
import { choices, pageAddress } from "./view.js";

const PAGES = [
  [/^#\/$/, overviewPage],
  [/^#\/new$/, editorPage],
  [/^#\/new\/(\w+)$/, (root, signal, id) => editorPage(root, signal, `jobs/${id}/config`)],
  [
    /^#\/new\/(\w+)\/fine-tune$/,
    (root, signal, id) => editorPage(root, signal, `jobs/${id}/config?fine_tune=true`),
  ],
  [/^#\/data$/, uploadsPage],
  [/^#\/data\/(\w+)$/, uploadPage],
  [
    /^#\/data\/(\w+)\/edit$/,
    (root, signal, id) => editorPage(root, signal, `datasets/${id}/config?${choices()}`),
  ],
  [/^#\/jobs\/(\w+)$/, jobPage],
  [/^#\/sweeps\/(\w+)$/, sweepPage],
  [/^#\/compare\/(\w+(?:,\w+)+)$/, comparePage],
];
const main = document.querySelector("main");
const signOut = document.querySelector("#sign-out");
let visit = new AbortController();

async function overviewPage(root, signal) {
  const lists = [sweepList(signal), jobList({}, signal)];
  fill(
    root,
    lists.map((list) => list.element),
  );
  await Promise.all(lists.map((list) => list.running));
}

// Ends whatever the page in view was doing, and gives an empty one.
function clearPage() {
  visit.abort();
  visit = new AbortController();
  document.title = "haltode";
  signOut.hidden = !token.get();
  return fill(main, h("div")).firstChild;
}

async function route() {
  const root = clearPage();
  const { signal } = visit;
  keepPlace(root, signal);
  const [pattern, page] = PAGES.find(([pattern]) => pattern.test(pageAddress())) ?? [];
  try {
    if (!page) throw new Error("There is no such page.");
    await page(root, signal, pageAddress().match(pattern)[1]);
  } catch (error) {
    if (signal.aborted) return;
    fill(
      clearPage(),
      h("p.note.bad", {}, error.message),
      h("p", {}, h("a", { href: "#/" }, "See all jobs")),
    );
  }
}

function askForToken() {
  const input = h("input", {
    type: "password",
    ariaLabel: "Token",
    required: true,
    pattern: "[ -~]+",
  });
  const note = h(
    "p.note.bad",
    {},
    token.get() && "The server no longer takes this browser's token.",
  );
  const form = h(
    "form.card.login",
    {},
    h("h1", {}, "This server needs its token"),
    h(
      "p.faint",
      {},
      "It is the HALTODE_TOKEN that the server was started with. This browser will remember it.",
    ),
    note,
    input,
    h("button.primary", {}, "Continue"),
  );

  async function signIn() {
    const given = input.value.trim();
    if (!(await accepts(given))) throw new Error("That token is not the server's.");
    token.set(given);
    route();
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(note, signIn);
  };
  fill(clearPage(), form);
  input.focus();
}

// A file that misses its target would replace the page.
for (const name of ["dragover", "drop"]) {
  addEventListener(
    name,
    (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(),
  );
}
addEventListener("hashchange", route);
addEventListener("unauthorized", askForToken);
addEventListener("storage", (event) => token.changedIn(event) && route());
signOut.onclick = () => route(token.set(null));
route();
