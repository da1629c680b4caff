// A job's result in words: its score, the step that this belongs to, and its baseline.

import { count, h, number, percent } from "./dom.js";

// The warnings about fitted equations.
export const DOUBTS = ["not_converged", "at_bound", "unidentifiable"];

// Of an evaluation, or of its baseline.
export function score(result) {
  if (result?.accuracy != null) return percent(result.accuracy);
  const failed = result?.failed_rows ? `, ${count(result.failed_rows)} failed` : "";
  return (result?.rmse == null ? "–" : `RMSE ${number(result.rmse)}`) + failed;
}

// A lead of less than a millionth is rounding, as it is to the run's own warning.
function trailsBaseline({ accuracy, rmse, baseline }) {
  if (baseline?.accuracy != null) return accuracy <= baseline.accuracy + 1e-6;
  return baseline?.rmse != null && rmse >= baseline.rmse * (1 - 1e-6);
}

// For a cell of a table. The result is that of the best step so far, which may not be the latest.
export function briefResult({ result, step, state }) {
  if (!result) return "–";
  return [
    score(result),
    result.step !== step && h("span.faint", {}, ` at step ${count(result.step)}`),
    state === "succeeded" &&
      DOUBTS.some((name) => result.warnings?.[name]) &&
      h("div.warning", {}, "its estimates have a warning"),
    state === "succeeded" &&
      trailsBaseline(result) &&
      h("div.warning", {}, "does not beat its baseline"),
  ];
}
