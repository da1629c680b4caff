// Making elements. Every string becomes a text node, so nothing from a user is read as markup.

export function h(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Fills an element again only if what it shows has changed, which keeps focus and selections.
const shown = new WeakMap();
export function refill(element, facts, make) {
  const key = JSON.stringify(facts);
  if (shown.get(element) !== key) fill(element, make());
  shown.set(element, key);
  return element;
}

export function table(head, body) {
  const cell = (name) => h(Array.isArray(name) ? "th.wide" : "th", {}, name);
  return h("div.card.table", {}, h("table", {}, h("thead", {}, h("tr", {}, head.map(cell))), body));
}

// `options` maps each value to its text.
export const select = (ariaLabel, options) =>
  h(
    "select",
    { ariaLabel },
    Object.entries(options).map(([value, text]) => h("option", { value }, text)),
  );

export const heading = (title, ...beside) =>
  h("div.row.heading", {}, h("h2", {}, title), h("span.grow"), beside);
export const badge = (state) => h(`span.state.${state}`, {}, state);
export const isActive = (thing) => thing.state === "queued" || thing.state === "running";
export const fitsSeries = (run) => run?.kind === "trajectory" || run?.kind === "equations";
export const count = (value) => value.toLocaleString("en");
// Such as "1 seed", "1,200 seeds" or "2 series".
export const counted = (value, noun) =>
  `${count(value)} ${noun}${value === 1 || noun.endsWith("s") ? "" : "s"}`;
export const number = (value) => (value == null ? "–" : String(Number(value.toPrecision(4))));
export const percent = (value) => `${(100 * value).toFixed(2)}%`;
export const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
export const moment = (text) =>
  new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800
    ? `${(seconds / 3600).toFixed(1)} h`
    : `${Math.round(seconds / 86400)} days`;
}

export function flatten(mapping, prefix = "") {
  return Object.entries(mapping).flatMap(([key, value]) =>
    value?.constructor === Object ? flatten(value, `${prefix}${key}.`) : [[prefix + key, value]],
  );
}

// Runs a task. Its failure goes in a `note`, is brought into view, and stays until the next attempt.
export async function attempt(note, run) {
  note.textContent = "";
  try {
    await run();
  } catch (error) {
    if (error.name === "AbortError") return;
    note.role = "alert";
    note.textContent = error.message;
    note.scrollIntoView({ block: "nearest" });
  }
}

// A button that is off while it makes such an attempt.
export function action(label, note, run, kind = "button") {
  const button = h(kind, { type: "button" }, label);
  button.onclick = async () => {
    button.disabled = true;
    await attempt(note, run);
    button.disabled = false;
  };
  return button;
}
