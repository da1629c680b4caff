// Giving a finished job a file, and seeing and downloading its predictions.

import { download, post } from "./api.js";
import { action, attempt, count, counted, fill, h, heading } from "./dom.js";
import {
  decimalChoice,
  dropZone,
  notes,
  offerWaysOut,
  rowsTable,
  rowsToSkip,
  skipped,
} from "./files.js";

const SHOWN_ROWS = 100;
const MOST_COLUMNS = 200; // that a run names
const ROWS_BEFORE_A_FORECAST = 5;
const ADVICE = {
  trajectory:
    "Give a row for each time that you want. Fill in the targets where they were measured, and leave the others empty.",
  equations:
    "Give a row for each time that you want, and for each dose since the start. The hidden states come back too.",
};
const cell = (x) => (typeof x === "number" && x % 1 ? Number(x.toPrecision(6)) : String(x ?? ""));

export function predicting(id, signal) {
  const [note, answer, hint] = [h("p.note.bad"), h("div.predictions"), h("p.faint")];
  const controls = { decimal: decimalChoice(), skip_rows: rowsToSkip() };
  let latest = null;

  // Earlier predictions stay until there are new ones.
  async function predict(file) {
    const asked = (latest = { file });
    const query = new URLSearchParams({ skip_failed: true });
    if (controls.decimal.value) query.set("decimal", controls.decimal.value);
    for (const row of skipped(controls.skip_rows)) query.append("skip_rows", row);
    const route = `jobs/${id}/predict?${query}`;
    // This copy can be sent again for the download, even if the file has changed by then.
    const body = new Blob([await file.arrayBuffer()]);
    const reply = await post(route, body, { signal });
    if (asked !== latest) return;
    const name = `${file.name.replace(/\.\w+(\.gz)?$/, "")}-predictions.csv`;
    const whole = `${route}&format=csv&with_inputs=true`;
    const save = () => download(whole, name, { method: "POST", body });
    show(reply, file.name, save, Math.max((reply.first_forecast ?? 0) - ROWS_BEFORE_A_FORECAST, 0));
  }

  function show(reply, name, save, from) {
    const { predictions, notices } = reply;
    const start = predictions.length > SHOWN_ROWS ? from : 0;
    const rows = predictions.slice(start, start + SHOWN_ROWS);
    const [keys, end] = [Object.keys(rows[0]), start + rows.length];
    const part = rows.length < predictions.length ? `${count(start + 1)} to ${count(end)} of ` : "";
    const turn = (label, to) =>
      h("button", { type: "button", onclick: () => show(reply, name, save, to) }, label);
    fill(
      answer,
      notes(notices),
      h(
        "div.row.filters",
        {},
        h("span", {}, `${part}${counted(predictions.length, "prediction")} for ${name}`),
        start > 0 && turn("Earlier rows", Math.max(start - SHOWN_ROWS, 0)),
        end < predictions.length && turn("Later rows", end),
        action("Download predictions", note, save, "button.primary"),
      ),
      rowsTable(
        keys,
        rows.map((row) => keys.map((key) => cell(row[key]))),
      ),
    );
  }

  async function offer(file) {
    await attempt(note, () => predict(file));
    offerWaysOut(note, controls);
  }

  for (const control of Object.values(controls))
    control.onchange = () => latest && offer(latest.file);
  const zone = dropZone(
    "Drop a file here to predict from, or click to choose one",
    note,
    (file) => {
      controls.skip_rows.value = ""; // Those were rows of another file.
      return offer(file);
    },
  );
  const title = heading("Predict", controls.decimal, controls.skip_rows);
  const element = h("div", { hidden: true }, title, hint, zone, note, answer);

  // Call it with each new status.
  function update({ state, run }) {
    element.hidden = state !== "succeeded";
    const names = run?.columns?.map((name) => `"${name}"`).join(", ");
    const more = run?.columns?.length === MOST_COLUMNS ? ", and any others of training" : "";
    const needed = names
      ? `It needs the columns ${names}${more}.`
      : "Give the columns of training.";
    const advice = Object.hasOwn(ADVICE, run?.kind)
      ? ADVICE[run.kind]
      : "Other columns are ignored.";
    hint.textContent = `${needed} ${advice}`;
  }

  return { element, update };
}
