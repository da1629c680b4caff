// The list of jobs. The server searches and sorts it, and the address holds the view.

import { badge, fill, h, heading, moment, select } from "./dom.js";
import { STATES, control, link, list, progress } from "./lists.js";
import { briefResult } from "./results.js";
import { choose, chosen, remembered } from "./view.js";

export const MOST_OVERLAID = 10;
const SORTS = { name: "Job", state: "State", result: "Result", time: "Submitted" };

export function jobList(filter, signal) {
  const changed = () => restart();
  const [search, order, ticks] = [searching(changed), sorting(changed), ticking()];
  const cells = (job, note, refresh) => [
    ["td.pick", 0, () => ticks.box(job)],
    ["td.name", 0, () => link("jobs", job.id, job.name)],
    [
      "td",
      [job.state, job.waiting_for],
      () => Object.assign(badge(job.state), { title: job.error ?? job.waiting_for ?? "" }),
    ],
    [
      "td",
      [job.step, job.waiting_for, job.result?.converged],
      () =>
        job.run
          ? progress(job.step, job.result?.converged ? job.step : job.run.total_steps)
          : waiting(job),
    ],
    ["td.result", [job.result, job.step, job.state], () => briefResult(job)],
    ["td.wide.faint", 0, () => moment(job.created_at)],
    ["td.control", job.state, () => control(`jobs/${job.id}`, job, note, refresh)],
  ];
  const { name, state, result, time } = order.buttons;
  const { element, running, restart } = list(
    {
      path: "jobs",
      query: () => ({ ...filter, ...search.query(), ...order.query() }),
      size: 50,
      head: ["", name, state, "Progress", result, time, ""],
      cells,
      empty: ["There are no such jobs. ", h("a", { href: "#/data" }, "Train on a file of yours.")],
    },
    signal,
  );
  return { element: [heading("Jobs", ticks.buttons), search.element, element], running };
}

const waiting = (job) =>
  job.waiting_for && h("span.faint.wide", {}, `needs ${job.waiting_for.split(". ")[0]}`);

function searching(changed) {
  const input = (type, more) => h("input", { type, ...more });
  const day = () => input("date", { min: "2000-01-01", max: "9998-12-31" });
  const states = { "": "All states", ...Object.fromEntries(STATES.map((s) => [s, s])) };
  const words = { ariaLabel: "Search", placeholder: "Search by name or id", maxLength: 200 };
  // Each has its control, its label, and what turns its text into the server's parameter.
  const conditions = {
    search: [input("search", words)],
    state: [select("State", states)],
    since: [day(), "From", (date) => midnight(date, 0)],
    until: [day(), "to", (date) => midnight(date, 1)],
    min_accuracy: [
      input("number", { min: 0, max: 100, step: "any" }),
      "Accuracy, % ≥",
      leastAccuracy,
    ],
    max_rmse: [input("number", { min: 0, step: "any" }), "RMSE ≤", mostRmse],
  };
  const controls = Object.entries(conditions).map(([name, [control, label]]) => {
    remembered(name, control, changed);
    return label ? h("label.faint", {}, `${label} `, control) : control;
  });
  const query = () =>
    Object.fromEntries(
      Object.entries(conditions)
        .filter(([, [control]]) => control.value && control.validity.valid)
        .map(([name, [control, , convert = String]]) => [name, convert(control.value)]),
    );
  return { element: h("div.row.filters", {}, controls), query };
}

// The list rounds its results, so a bound that could be one of them takes in all that round to it.
function leastAccuracy(text) {
  const bound = Number(text);
  const rounding = Number(bound.toFixed(2)) === bound ? 0.005 : 0;
  return Math.max(0, bound - rounding) / 100;
}

function mostRmse(text) {
  const bound = Number(text);
  const lastDigit = 10 ** (Math.floor(Math.log10(bound)) - 3);
  return Number(bound.toPrecision(4)) === bound ? bound + lastDigit / 2 : bound;
}

// The start of a day in the visitor's own time zone.
function midnight(date, daysLater) {
  const time = new Date(`${date}T00:00`);
  time.setDate(time.getDate() + daysLater);
  return time.toISOString();
}

// A button for each column that can be sorted by. A second click reverses the order.
function sorting(changed) {
  const query = () => ({
    sort: chosen("sort").find((key) => Object.hasOwn(SORTS, key)) ?? "time",
    reverse: chosen("reverse").length > 0,
  });
  const buttons = Object.fromEntries(
    Object.keys(SORTS).map((key) => [key, h("button.sort", { onclick: () => sortBy(key) })]),
  );

  function show() {
    const { sort, reverse } = query();
    for (const [key, title] of Object.entries(SORTS)) {
      const arrow = key === sort && h("span", { ariaHidden: true }, reverse ? " ▴" : " ▾");
      fill(buttons[key], title, arrow).ariaPressed = key === sort;
    }
  }

  function sortBy(key) {
    const { sort, reverse } = query();
    choose("sort", [key]);
    choose("reverse", [key === sort && !reverse]);
    changed(show());
  }

  show();
  return { buttons, query };
}

// The jobs to overlay. A search or another page may hide some, so their number is always on view.
function ticking() {
  const picked = new Set(chosen("ticked"));
  const overlay = h("button", { title: `Tick from 2 to ${MOST_OVERLAID} jobs` }, "Overlay");
  const untick = h("button");
  overlay.onclick = () => (location.hash = `#/compare/${[...picked]}`);
  untick.onclick = () => {
    for (const box of document.querySelectorAll("td.pick input")) box.checked = false;
    show(picked.clear());
  };

  function show() {
    choose("ticked", [...picked]);
    overlay.disabled = picked.size < 2 || picked.size > MOST_OVERLAID;
    [untick.hidden, untick.textContent] = [!picked.size, `Untick ${picked.size}`];
  }

  const box = ({ id }) =>
    h("input", {
      type: "checkbox",
      checked: picked.has(id),
      ariaLabel: `Overlay ${id}`,
      onchange: ({ target }) => show(target.checked ? picked.add(id) : picked.delete(id)),
    });
  show();
  return { buttons: [untick, overlay], box };
}
