// The table of a sweep's points or a search's trials, each with its jobs and its means over seeds.

import { swatch } from "./charts.js";
import { count, h, number, percent, plain, table } from "./dom.js";

export const MEASURES = {
  accuracy: "Accuracy",
  exact_match: "Exact match",
  rmse: "RMSE",
  validation_accuracy: "Validation accuracy",
  validation_rmse: "Validation RMSE",
  baseline_accuracy: "Baseline accuracy",
  baseline_rmse: "Baseline RMSE",
  failed_rows: "Failed rows",
  validation_failed_rows: "Failed rows in validation",
  loss: "Loss",
  evaluations_mean: "Field evaluations",
  solver_steps_mean: "Solver steps",
  halt_time_mean: "Halting time",
  validation_evaluations_mean: "Validation field evaluations",
  validation_mae: "Validation MAE",
  validation_task_loss: "Validation task loss",
};
export const COSTS = ["evaluations_mean", "solver_steps_mean", "halt_time_mean"];
const OBJECTIVES_ONLY = ["validation_evaluations_mean", "validation_mae", "validation_task_loss"];
const USUAL = Object.keys(MEASURES).filter((key) => !OBJECTIVES_ONLY.includes(key));
const MOST_LINKS = 3;

export const objectiveKey = (name) =>
  `validation_${name === "evaluations" ? "evaluations_mean" : name}`;

// A cost that is zero throughout is that of a model without a solver.
export const isShown = (key, rows) =>
  rows.some(({ metrics }) => metrics[key] && (metrics[key].mean > 0 || !COSTS.includes(key)));

export const describePoint = (values) =>
  Object.entries(values)
    .map(([key, value]) => `${key} = ${asInName(value)}`)
    .join(", ");

// A number is written as the server writes it in a job's name, so that a search for it finds the job.
function asInName(value) {
  if (typeof value !== "number" || Number.isInteger(value)) return plain(value);
  const rounded = Number(value.toPrecision(6));
  if (Math.abs(rounded) >= 1e-4 && Math.abs(rounded) < 1e6) return String(rounded);
  return rounded.toExponential().replace(/(?<=e[+-])\d$/, "0$&");
}

// What tells the best from the others comes first, since a wide table runs out of view.
export function pointsTable(rows, search) {
  const objectives = (search?.objectives ?? []).map(objectiveKey);
  const others = USUAL.filter((key) => !objectives.includes(key) && isShown(key, rows));
  const line = (row, place) =>
    h(
      "tr",
      {},
      h("td.pick", {}, swatch(place), search && trial(row, place)),
      h("td", {}, links(row.job_ids)),
      objectives.map((key) => spread(key, row)),
      Object.values(row.values).map((value) => h("td", {}, h("code", {}, asInName(value)))),
      h("td", {}, `${row.jobs.succeeded} / ${row.job_ids.length}`),
      others.map((key) => spread(key, row)),
    );
  const head = [
    search ? "Trial" : "",
    "Jobs",
    ...objectives.map((key) => MEASURES[key]),
    ...Object.keys(rows[0].values),
    "Succeeded",
    ...others.map((key) => MEASURES[key]),
  ];
  return table(head, h("tbody", {}, rows.map(line)));
}

const trial = ({ best, stopped_early }, place) => [
  `${place + 1} `,
  best ? h("strong", {}, "best") : stopped_early > 0 && h("span.faint", {}, "stopped early"),
];

function links(ids) {
  const link = (id) => [h("a", { href: `#/jobs/${id}` }, h("code", {}, id.slice(0, 6))), " "];
  const more = ids.length - MOST_LINKS;
  return [ids.slice(0, MOST_LINKS).map(link), more > 0 && h("span.faint", {}, `+${count(more)}`)];
}

function spread(key, { metrics }) {
  if (!metrics[key]) return h("td", {}, "–");
  const { mean, std } = metrics[key];
  const show = /accuracy$|exact_match$/.test(key) ? percent : number;
  const deviation = std !== null && ` ± ${show(Number(std.toPrecision(2)))}`;
  return h("td", {}, show(mean), h("span.faint", {}, deviation));
}
