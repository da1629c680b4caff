// The page that submits a job or a sweep. The server checks the text as it is typed.

import { create, get, newKey, post, retrying, unlessDeleted } from "./api.js";
import { action, attempt, counted, fill, h } from "./dom.js";
import { Draft } from "./draft.js";

const FIRST = "annuli_2d";
const GRID = "grid:\n  loss.ponder_weight: [0.001, 0.01, 0.1]\nseeds: 3\n";
const IS_SWEEP = /^["']?config["']? *:/im;
const SOURCE_IS_GONE = "What this config was made from has been deleted. Your text is kept.";

// `source` is the route that gives the text to start from, if that is not a shipped config.
export async function editorPage(root, signal, source) {
  const draft = new Draft(source);
  const text = h("textarea", {
    wrap: "off",
    spellcheck: false,
    autocapitalize: "off",
    ariaLabel: "Config",
  });
  const [lines, problems, verdict, note] = [
    h("div.lines", { ariaHidden: true }),
    h("ul.problems", { role: "alert" }),
    h("span.faint"),
    h("p.note.bad"),
  ];
  const sourceNote = h("p.note");
  const choice = h(
    "select",
    { ariaLabel: "Shipped config" },
    h("option", { value: "" }, "Start from a shipped config…"),
  );
  const widen = h("button", { onclick: makeSweep }, "Make it a sweep");
  const undo = h("button", { onclick: takeBack, title: "Bring back the replaced text" }, "Undo");
  const revert = h("button", { hidden: true }, "Back to the original");
  let [timer, key] = [null, null];

  function show(found) {
    fill(
      lines,
      text.value.split("\n").map((line, index) => {
        const own = found
          .filter((problem) => problem.line === index + 1)
          .map((problem) => problem.msg);
        return h(
          own.length ? "div.line.wrong" : "div.line",
          {},
          `${line}  `,
          own.length > 0 && h("span.message", {}, own.join(" ")),
        );
      }),
    );
    fill(
      problems,
      found.map(({ field, line, msg }) =>
        h(
          "li",
          {},
          h(
            "button",
            { onclick: () => line && select(line) },
            line && `Line ${line}: `,
            field && h("code", {}, `${field} `),
            msg,
          ),
        ),
      ),
    );
    text.ariaInvalid = found.length > 0;
  }

  function select(line) {
    const all = text.value.split("\n");
    const end = all.slice(0, line).join("\n").length;
    text.focus();
    text.setSelectionRange(end - all[line - 1].length, end);
    lines.children[line - 1].scrollIntoView({ block: "center" });
  }

  // Asks whether the text is a job or a sweep. Gives nothing if it is refused or has changed since.
  async function check() {
    const sent = text.value;
    const answer = await post("configs/check", sent, { signal }).catch((error) => error);
    if (sent !== text.value || signal.aborted) return null;
    if (answer.transient) throw answer;
    show(answer.problems ?? []);
    if (!answer.kind) return void fill(verdict);
    const isSweep = answer.kind === "sweep";
    fill(
      verdict,
      isSweep ? `A sweep of ${counted(answer.jobs, "job")}, valid.` : "One job, valid.",
    );
    widen.disabled = isSweep;
    return answer.kind;
  }

  // A check that nobody asked for leaves the note alone, since that tells how Submit fared.
  const checkAside = () => check().catch((error) => fill(verdict, `Not checked. ${error.message}`));

  function changed() {
    key = newKey();
    widen.disabled = IS_SWEEP.test(text.value);
    undo.disabled = draft.replaced === null;
    fill(verdict);
    show([]);
    clearTimeout(timer);
    timer = setTimeout(checkAside, 350);
  }

  // The focus stays where it is, so that a name can be typed into the list of shipped configs.
  function showDraft() {
    text.value = draft.text;
    text.setSelectionRange(0, 0);
    changed();
  }

  function replace(value) {
    draft.replace(value);
    showDraft();
  }

  function takeBack() {
    draft.undo();
    choice.value = "";
    showDraft();
  }

  function makeSweep() {
    draft.edit(text.value); // Undo comes back to this very text.
    replace(GRID + "config:\n" + text.value.replace(/^(?=.)/gm, "  "));
  }

  async function submit() {
    clearTimeout(timer);
    const sentKey = key;
    const kind = await check();
    if (!kind) return;
    const made = await create(`${kind}s`, text.value, sentKey);
    if (source && key === sentKey) draft.discard();
    if (!signal.aborted) location.hash = `#/${kind}s/${made.id}`;
  }

  // Fetches what the controls offer, and gives the text to start from.
  async function load() {
    const shipped = await retrying(signal, () => get("configs", signal));
    const textOf = (name) => shipped.find((config) => config.name === name).text;
    choice.append(...shipped.map(({ name }) => h("option", {}, name)));
    choice.onchange = () => choice.value && replace(textOf(choice.value));
    if (!source) return textOf(FIRST);
    const original = await retrying(signal, () => get(source, signal));
    revert.onclick = () => replace(original.text);
    revert.hidden = false;
    return original.text;
  }

  text.oninput = () => {
    draft.edit(text.value);
    choice.value = "";
    changed();
  };
  text.onkeydown = (event) => {
    const isUndo = event.key === "z" && (event.ctrlKey || event.metaKey);
    if (event.key === "Enter" && !event.isComposing) breakLine(text, event);
    if (isUndo && draft.isUntouched) {
      event.preventDefault();
      takeBack();
    }
  };

  // A draft needs nothing of the server, so it shows even if that is down or its source is gone.
  const hadDraft = draft.text !== null;
  if (!hadDraft) draft.edit(await load());
  addEventListener("reconnected", checkAside, { signal });
  document.title = "New job · haltode";
  fill(
    root,
    h("div.row", {}, h("h1", {}, "New job"), h("span.grow"), revert, choice, widen, undo),
    sourceNote,
    h("div.card.editor", {}, lines, text),
    h(
      "div.verdict",
      {},
      problems,
      h("div.row", {}, action("Submit", note, submit, "button.primary"), verdict),
      note,
    ),
  );
  showDraft();
  if (!hadDraft) return;
  await attempt(sourceNote, async () => {
    const original = await load().catch(unlessDeleted);
    if (original === null) fill(sourceNote, SOURCE_IS_GONE);
  });
}

// Starts a line with the indent of the one before, or deeper if that one opens a section.
function breakLine(text, event) {
  const line = text.value.slice(0, text.selectionStart).split("\n").at(-1);
  const indent = line.match(/^ */)[0] + (/^[^#]*: *$/.test(line) ? "  " : "");
  // Unlike a change of the value, this is undone by Ctrl-Z.
  if (document.execCommand("insertText", false, `\n${indent}`)) event.preventDefault();
}
