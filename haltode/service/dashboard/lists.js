// Paged lists that keep themselves up to date, the list of sweeps, and the buttons in their rows.

import { early, every, get, post, remove } from "./api.js";
import {
  action,
  badge,
  count,
  counted,
  h,
  heading,
  isActive,
  moment,
  refill,
  table,
} from "./dom.js";
import { choose, chosen } from "./view.js";

export const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

export function progress(done, total) {
  return [
    h("progress", { max: total, value: done }),
    h("span.faint.wide", {}, ` ${count(done)} / ${count(total)}`),
  ];
}

const sweptKeys = ({ grid, search }) => Object.keys({ ...grid, ...search?.ranges });

export function sweepProgress({ jobs }) {
  const total = STATES.reduce((sum, state) => sum + jobs[state], 0);
  return progress(jobs.succeeded + jobs.failed, total);
}

// Cancel or resume, whichever applies to a job or a sweep at this `path`.
export function control(path, thing, note, refresh) {
  if (thing.state === "succeeded") return null;
  const [label, route] = isActive(thing) ? ["Cancel", "cancel"] : ["Resume", "resume"];
  const button = action(label, note, () => post(`${path}/${route}`).then(() => early(refresh)));
  // The second half of a double click would land on the opposite button, which takes this one's place.
  const ignoreRepeat = (event) => event.detail > 1 && event.stopImmediatePropagation();
  button.addEventListener("click", ignoreRepeat, { capture: true });
  return button;
}

export function deletion(path, thing, what, note) {
  const run = async () => {
    if (!confirm(`Delete ${what}? This cannot be undone.`)) return;
    await remove(path);
    location.hash = "#/";
  };
  return !isActive(thing) && action("Delete", note, run, "button.danger");
}

// `cells` gives, for each cell of a row, its kind, the facts that it shows, and how to make it.
export function list({ path, query, size, head, cells, empty }, signal) {
  const [body, rows] = [h("tbody"), new Map()];
  let trail = chosen(`${path}-before`);
  const [grid, none, note] = [
    table(head, body),
    h("p.faint", { hidden: true }, empty),
    h("p.note.bad.pinned"),
  ];
  let [last, latest] = [null, 0];
  let shownTrail = []; // It lags behind `trail` until the server answers.
  const newer = action("Newer", note, () => turnTo(shownTrail.slice(0, -1)));
  const older = action("Older", note, () => turnTo([...shownTrail, last]));
  const element = h(`div.list.${path}`, {}, note, grid, h("div.row", {}, newer, older), none);

  // `trail` has the id of the last row of each page before the one that is wanted.
  async function turnTo(newTrail) {
    trail = newTrail;
    await early(refresh);
    if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
  }

  async function refresh() {
    const asked = ++latest;
    signal.throwIfAborted(); // The address may be another page's by now.
    choose(`${path}-before`, trail);
    const parameters = new URLSearchParams({
      ...query(),
      limit: size + 1,
      ...(trail.length && { before: trail.at(-1) }),
    });
    const found = await get(`${path}?${parameters}`, signal).catch((error) => {
      if (error.status !== 404 || !trail.pop()) throw error; // The page's anchor was deleted.
    });
    if (!found || asked !== latest) return;
    const page = found.slice(0, size);
    for (const [id, row] of rows)
      if (!page.some((thing) => thing.id === id)) rows.delete(id) && row.remove();
    page.forEach((thing, place) => {
      const parts = cells(thing, note, refresh);
      if (!rows.has(thing.id))
        rows.set(
          thing.id,
          h(
            "tr",
            {},
            parts.map(([kind]) => h(kind)),
          ),
        );
      const row = rows.get(thing.id);
      parts.forEach(([, facts, make], column) => refill(row.cells[column], facts, make));
      if (body.children[place] !== row) body.insertBefore(row, body.children[place] ?? null);
    });
    last = page.at(-1)?.id;
    shownTrail = [...trail];
    [grid.hidden, none.hidden] = [!page.length, page.length > 0];
    [newer.hidden, older.hidden] = [!trail.length, found.length <= size];
  }

  grid.hidden = newer.hidden = older.hidden = true;
  return {
    element,
    running: every(1500, signal, refresh),
    restart: () => turnTo([]),
  };
}

export const link = (path, id, name) => [
  h("a", { href: `#/${path}/${id}` }, name),
  h("code.faint", {}, ` ${id.slice(0, 6)}`),
];

export function sweepList(signal) {
  const cells = (sweep, note, refresh) => [
    [
      "td.name",
      0,
      () => link("sweeps", sweep.id, sweep.name ?? (sweptKeys(sweep).join(", ") || "seeds")),
    ],
    ["td", sweep.state, () => badge(sweep.state)],
    ["td", sweep.jobs, () => sweepProgress(sweep)],
    [
      "td.wide.name",
      0,
      () => h("code", {}, [...sweptKeys(sweep), counted(sweep.seeds.length, "seed")].join(" × ")),
    ],
    ["td.wide.faint", 0, () => moment(sweep.created_at)],
    ["td", sweep.state, () => control(`sweeps/${sweep.id}`, sweep, note, refresh)],
  ];
  const head = ["Sweep", "State", "Jobs done", ["Grid"], ["Submitted"], ""];
  const empty = "There are none. Add a grid to a config in the editor, or run haltode sweep.";
  const { element, running } = list(
    { path: "sweeps", query: () => ({}), size: 5, head, cells, empty },
    signal,
  );
  return { element: [heading("Sweeps"), element], running };
}
