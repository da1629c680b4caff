// The parameters of fitted equations, with how far each can be trusted.

import { count, h, heading, number } from "./dom.js";
import { rowsTable } from "./files.js";

const precise = (value) => (value == null ? "–" : String(Number(value.toPrecision(5))));
const withError = (value, error) => precise(value) + (error == null ? "" : ` ± ${number(error)}`);

// `result` is a job's, or null.
export function estimates(result) {
  if (!result?.standard_errors) return null;
  const { field_parameters: values, spreads = {}, series_parameters: own = {} } = result;
  const hasSpreads = Object.keys(spreads).length > 0;
  const row = ([name, value]) => [
    [name, Object.hasOwn(spreads, name) && h("span.faint", {}, " of the typical series")],
    precise(value),
    number(result.standard_errors[name]),
    result.intervals[name]?.map(number).join(" to ") ?? "–",
    ...(hasSpreads ? [Object.hasOwn(spreads, name) ? number(spreads[name]) : ""] : []),
  ];
  const head = ["Parameter", "Estimate", "Standard error", "95% interval"];
  const errors = Object.entries(result.error_deviations)
    .map(([name, deviation]) => `${number(deviation)} in ${name}`)
    .join(", ");
  const method = result.stiff ? " The equations are stiff, and were solved by radau5." : "";
  return h(
    "div.estimates",
    {},
    heading("Estimates", h("span.faint", {}, `at step ${count(result.step)}`)),
    Object.keys(values).length > 0 &&
      rowsTable(
        hasSpreads ? [...head, "Spread between series"] : head,
        Object.entries(values).map(row),
      ),
    h(
      "p.faint",
      {},
      `The errors' standard deviation (of the logarithm, if they are proportional) is ${errors}.${method}`,
    ),
    result.other_fits?.map(otherFit),
    correlations(result.correlations),
    hasSpreads && ofEachSeries(own, result.series_standard_errors),
  );
}

function otherFit(values) {
  const listed = Object.entries(values).map(([name, value]) => `${name} = ${number(value)}`);
  return h(
    "p.note",
    {},
    `The data fit as well with ${listed.join(", ")}. A bound can rule that out.`,
  );
}

function correlations(matrix) {
  const names = Object.keys(matrix);
  if (names.length < 2) return null;
  const cell = (r) =>
    r === null ? "–" : h(Math.abs(r) > 0.9 ? "strong" : "span", {}, r.toFixed(2));
  return rowsTable(
    ["Correlation", ...names],
    names.map((row) => [row, ...names.map((column) => cell(matrix[row][column]))]),
  );
}

function ofEachSeries(values, errors) {
  const names = Object.keys(values);
  const row = (series) => [
    series,
    ...names.map((name) => withError(values[name][series], errors[name][series])),
  ];
  return h(
    "details.card",
    {},
    h("summary", {}, "Each series' own, ± standard errors"),
    rowsTable(["Series", ...names], Object.keys(values[names[0]]).map(row)),
  );
}
