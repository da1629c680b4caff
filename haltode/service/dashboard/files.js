// Taking a file from the visitor, and showing its first rows.

import { attempt, fill, h, select, table } from "./dom.js";

// A place to drop a file on, or to click. It is busy while `take` has the file.
export function dropZone(label, note, take) {
  const input = h("input", { type: "file", ariaLabel: label });
  const text = h("span", {}, label);
  const zone = h("label.card.drop", {}, text, input);

  async function accept(files) {
    if (!files.length || input.disabled) return;
    const [file, ...others] = files;
    [input.disabled, text.textContent] = [true, `Reading ${file.name}…`];
    await attempt(note, () => {
      if (others.length) throw new Error("Give one file at a time.");
      return take(file);
    });
    [input.disabled, input.value, text.textContent] = [false, "", label];
  }

  input.onchange = () => accept(input.files);
  zone.ondragover = () => zone.classList.add("over");
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => zone.ondragleave(accept(event.dataTransfer.files));
  return zone;
}

export const decimalChoice = () =>
  select("Decimal mark", {
    "": "Decimal mark: as the file shows",
    point: "Decimal point, as in 1,234.5",
    comma: "Decimal comma, as in 1.234,5",
  });

export const rowsToSkip = () =>
  h("input", { ariaLabel: "Rows to leave out", placeholder: "Rows to leave out" });

// The row numbers in such an input. Anything else in it is an error.
export function skipped(input) {
  const rows = input.value.split(/[\s,;]+/).filter(Boolean);
  const wrong = rows.find((row) => !/^\d+$/.test(row));
  if (wrong) throw new Error(`"${wrong}" is not the number of a row. Write rows like 2, 14.`);
  return rows;
}

// A message gives its way out as a setting, such as `data.decimal: comma`. Where `controls` has
// one for that key, this puts a button in the setting's place, which changes the control.
export function offerWaysOut(note, controls) {
  const parts = note.textContent.split(/(`(?:data\.)?\w+: [\w, [\]]+`)/).map((part) => {
    const [, key, text] = part.match(/^`(?:data\.)?(\w+): \[?(.+?)\]?`$/) ?? [];
    if (!Object.hasOwn(controls, key)) return part;
    const control = controls[key];
    const option = [...(control.options ?? [])].find(({ value }) => value === text);
    const button = h(
      "button.primary",
      { type: "button" },
      option?.text ?? `${control.ariaLabel}: ${text}`,
    );
    button.onclick = () => {
      control.value = text;
      for (const name of ["input", "change"]) control.dispatchEvent(new Event(name));
    };
    return button;
  });
  return fill(note, parts);
}

export const notes = (texts) => texts.map((text) => h("p.note", {}, text));

export function rowsTable(head, rows) {
  const row = (cells) =>
    h(
      "tr",
      {},
      cells.map((cell) => h("td", {}, cell)),
    );
  return table(head, h("tbody", {}, rows.map(row)));
}
