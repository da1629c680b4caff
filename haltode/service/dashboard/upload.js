// The page of one upload: how it is read, what each column is for, and the config that follows.
// The choices in the address are the config's `data` keys, so the server takes them as they are.

import { aboutAFile } from "./advice.js";
import { create, get, newKey, retrying } from "./api.js";
import { action, attempt, count, counted, fill, h, heading, select } from "./dom.js";
import { decimalChoice, notes, offerWaysOut, rowsTable, rowsToSkip, skipped } from "./files.js";
import { uploadName } from "./uploads.js";
import { choices, choose, chosen, remembered } from "./view.js";

const MOST_COLUMNS = 200;
const KINDS = {
  "": "A table: each row is a sample",
  series: "Time series: each row is a moment",
  equations: "Time series, with equations that I write",
};
const OF_SERIES = { time: "Time", series: "Series", targets: "Target", inputs: "Input" };
// What a column can be for. One that no key names has the first role.
const ROLES = {
  "": { "": "Feature", targets: "Target", ignore: "Leave out" },
  series: { "": "Leave out", ...OF_SERIES },
  equations: { "": "Constant, or unused", ...OF_SERIES, doses: "Dose" },
};
const KEYS = ["targets", "ignore", "time", "series", "inputs", "doses"];
const ONLY_ONE = ["time", "series", "doses"];
const HINTS = {
  "": "Choose the target, which is what to predict. It is predicted from the features.",
  series:
    "Choose the time, and as targets the quantities to forecast. If the file has several " +
    "series, choose the column that tells them apart. Inputs drive the targets from outside.",
  equations:
    "Choose the time, and as targets what was measured. If the file has several series, such as " +
    "patients, choose the column that tells them apart. Equations may name the other columns: " +
    "an input varies with time, and a constant does not.",
};
const UNITS = ["seconds", "minutes", "hours", "days", "weeks", "months", "years"];
const RATES = {
  "": "Unit of time",
  ...Object.fromEntries(UNITS.map((unit) => [unit, `Time in ${unit}`])),
};
const DATES = {
  "": "Dates: as the file shows",
  day_first: "Dates: day first",
  month_first: "Dates: month first",
  year_first: "Dates: year first",
  number: "Times are plain numbers",
};

export async function uploadPage(root, signal, id) {
  const path = `datasets/${id}`;
  const upload = await retrying(signal, () => get(path, signal));
  const [summary, columns, config] = [h("span.faint"), h("div"), h("div")];
  const [readingNote, configNote] = [h("p.note.bad"), h("p.note.bad")];
  const kind = remembered("kind", select("Kind of data", KINDS), show);
  const decimal = remembered("decimal", decimalChoice(), read);
  const dates = remembered("time_format", select("Dates", DATES), read);
  const unit = remembered("time_unit", select("Unit of time", RATES), showConfig);
  const skip = Object.assign(rowsToSkip(), { value: chosen("skip_rows").join(", ") });
  skip.onchange = read;
  const controls = { decimal, time_format: dates, time_unit: unit, skip_rows: skip };
  const withWaysOut = (text, tag) => offerWaysOut(h(tag, {}, aboutAFile(text)), controls);
  let [preview, asking] = [null, new AbortController()];

  // The address keeps the roles of all kinds of data, and a config takes those of one.
  function dataKeys() {
    const keys = choices();
    for (const key of KEYS) if (!(key in ROLES[kind.value])) keys.delete(key);
    if (kind.value === "equations") keys.set("equations", true);
    else keys.delete("time_unit");
    return keys;
  }

  // Only the latest question counts: asking drops the answer to the one before.
  function ask(route) {
    asking.abort();
    asking = new AbortController();
    const wanted = AbortSignal.any([signal, asking.signal]);
    return retrying(wanted, () => get(`${path}/${route}?${dataKeys()}`, wanted));
  }

  async function read() {
    fill(summary, "Reading…");
    [columns, config, configNote].forEach((part) => fill(part));
    preview = null;
    await attempt(readingNote, async () => {
      choose("skip_rows", skipped(skip));
      preview = await ask("preview");
    });
    offerWaysOut(readingNote, controls);
    if (readingNote.textContent) fill(summary);
    show();
  }

  function show() {
    unit.hidden = kind.value !== "equations";
    if (!preview) return;
    const shown = preview.columns.slice(0, MOST_COLUMNS - 1);
    if (preview.columns.length >= MOST_COLUMNS) shown.push(preview.columns.at(-1)); // Often the target.
    const hidden = preview.columns.length - shown.length;
    const rows = Array.from({ length: Math.max(...shown.map(({ first }) => first.length)) });
    fill(summary, `${counted(preview.rows, "row")}, ${counted(preview.columns.length, "column")}`);
    fill(
      columns,
      preview.notices.map((notice) => withWaysOut(notice, "p.note")),
      preview.columns.map(({ problem }) => problem && withWaysOut(problem, "p.note.bad")),
      notes(hidden ? [`${count(hidden)} columns before the last are not shown.`] : []),
      h("p.faint", {}, HINTS[kind.value]),
      rowsTable(
        shown.map(columnHead),
        rows.map((_, row) => shown.map(({ first }) => first[row])),
      ),
    );
    showConfig();
  }

  function columnHead({ name, type, missing, no_feature }) {
    const isUnused = no_feature && !kind.value; // The server leaves it out, unless it is a target.
    const roles = isUnused ? { "": "Leave out", targets: "Target" } : ROLES[kind.value];
    const role = select(`Role of ${name}`, roles);
    role.refresh = () =>
      (role.value = Object.keys(roles).find((key) => chosen(key).includes(name)) ?? "");
    role.refresh();
    role.onchange = () => assign(name, role.value);
    const facts = [type ?? "unreadable", missing > 0 && `${count(missing)} missing`];
    return h(
      "div.column",
      {},
      h("strong", {}, name),
      h("div", {}, facts.filter(Boolean).join(", ")),
      role,
      isUnused && h("div.why", {}, no_feature),
    );
  }

  function assign(name, role) {
    for (const key of KEYS.filter((key) => key in ROLES[kind.value])) {
      const others = chosen(key).filter((other) => other !== name);
      if (key !== role) choose(key, others);
      else choose(key, ONLY_ONE.includes(key) ? [name] : [...others, name]);
    }
    for (const control of columns.querySelectorAll("select")) control.refresh();
    showConfig();
  }

  async function showConfig() {
    asking.abort();
    fill(configNote);
    if (!preview || !chosen("targets").length || (kind.value && !chosen("time").length))
      return fill(config);
    const waiting = fill(config, h("p.faint", {}, "Loading the data, as a job would…")).firstChild;
    await attempt(configNote, async () => {
      const [{ text, notices }, key] = [await ask("config"), newKey()];
      const train = async () => (location.hash = `#/jobs/${(await create("jobs", text, key)).id}`);
      const href = `#/data/${id}/edit?${dataKeys()}`;
      const steps =
        kind.value === "equations"
          ? [h("a.button.primary", { href }, "Write the equations")]
          : [
              h("a.button", { href }, "Edit it first"),
              action("Train", configNote, train, "button.primary"),
            ];
      fill(
        config,
        heading("A config to start from", steps),
        h("pre.card", {}, text),
        notices.map((text) => !preview.notices.includes(text) && withWaysOut(text, "p.note")),
      );
    });
    offerWaysOut(configNote, controls);
    waiting.remove();
  }

  document.title = `${uploadName(upload)} · haltode`;
  fill(
    root,
    h("div.row", {}, h("h1", {}, uploadName(upload)), summary),
    h("div.row.filters", {}, kind, decimal, dates, unit, skip),
    readingNote,
    columns,
    configNote,
    config,
  );
  await read();
}
