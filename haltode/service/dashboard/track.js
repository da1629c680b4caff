// A job's records as columns, and those columns at the few points that a chart has room for.

import { every, follow, get } from "./api.js";
import { dark } from "./charts.js";
import { fitsSeries, isActive } from "./dom.js";

export const FIGURES = {
  loss: "Total loss",
  task_loss: "Task loss",
  ponder_loss: "Ponder loss",
  haste_loss: "Haste loss",
  delay_loss: "Delay loss",
  work_loss: "Work loss",
  continuity_loss: "Continuity loss",
  accuracy: "Accuracy",
  exact_match: "Exact match",
  rmse: "RMSE",
  halt_time_mean: "Mean halting time",
  solver_steps_mean: "Solver steps",
};
const KEYS = Object.keys(FIGURES);
const columns = () => Object.fromEntries(KEYS.map((key) => [key, { x: [], y: [] }]));

export class Track {
  seq = 0;
  step = columns();
  eval = columns();
  validation = columns();
  baselines = {}; // of `eval` and of `validation`
  nonzero = new Set(); // the figures that have been other than zero
  histograms = [];
  warnings = new Map(); // those that stand, by name. Each has its `step` and its `text`.
  evaluatedOn = "test";
  stoppedEarly = null; // or the reason
  isPlainFit = false; // It has time series, and no event has stopped one.
  #following = false;

  add(record) {
    this.seq = record.seq;
    if (record.type !== "step" && record.type !== "eval") return;
    this.#append(record.type, record.step, record);
    this.isPlainFit = (this.isPlainFit || fitsSeries(record.run)) && !record.halted_fraction;
    if (record.split === "train") this.evaluatedOn = "training set";
    if (record.stopped_early) {
      this.stoppedEarly = record.pruned
        ? "its search found it behind the other trials"
        : "validation did not improve for train.patience epochs";
    }
    if (record.validation) this.#append("validation", record.step, record.validation);
    for (const [name, text] of Object.entries(record.warnings ?? {})) {
      if (text) this.warnings.set(name, { step: record.step, text });
      else this.warnings.delete(name);
    }
    if (record.halt_histogram) {
      this.histograms.push({
        step: record.step,
        mean: record.halt_time_mean,
        ...record.halt_histogram,
      });
    }
  }

  #append(split, step, figures) {
    this.baselines[split] ??= figures.baseline;
    for (const key of KEYS) {
      if (figures[key] == null) continue;
      this[split][key].x.push(step);
      this[split][key].y.push(figures[key]);
      if (figures[key] !== 0) this.nonzero.add(key);
    }
  }

  // Call it with each new status, since a job that has ended may be resumed.
  keepUpWith(job, signal) {
    if (this.#following || (!isActive(job) && this.seq >= job.last_seq)) return;
    this.#following = true;
    follow(job.id, this, signal)
      .catch(() => {}) // Whoever polls the status meets the same refusal, and shows it.
      .finally(() => (this.#following = false));
  }
}

// Draws each new snapshot of a job, once it `mayHaveOne`. A job that stands still is not asked.
export function onSnapshot(path, status, mayHaveOne, signal, draw) {
  let [asked, drawn] = [null, null];
  const facts = (...all) => JSON.stringify([...all, dark.matches]);
  every(1000, signal, async () => {
    const job = status();
    if (!mayHaveOne() || asked === (asked = facts(job.state, isActive(job) && job.step))) return;
    const snapshot = await get(path, signal).catch((error) => {
      if (error.status !== 404) asked = null;
      if (error.transient) throw error;
    });
    if (snapshot && drawn !== (drawn = facts(snapshot.step, job.state))) await draw(snapshot);
  });
}

// Cuts a range of steps into at most `most` stretches, and gives each one's mean, minimum and maximum.
export function thin({ x, y }, range, most) {
  const from = range ? Math.max(0, firstAtLeast(x, range[0]) - 1) : 0;
  const to = range ? Math.min(x.length, firstAtLeast(x, range[1]) + 1) : x.length;
  const size = Math.ceil((to - from) / most);
  const found = { x: [], mean: [], low: [], high: [], size };
  for (let start = from; start < to; start += size) {
    const end = Math.min(start + size, to);
    let [sum, low, high] = [0, Infinity, -Infinity];
    for (let i = start; i < end; i++) {
      sum += y[i];
      low = Math.min(low, y[i]);
      high = Math.max(high, y[i]);
    }
    found.x.push(x[end - 1]);
    found.mean.push(sum / (end - start));
    found.low.push(low);
    found.high.push(high);
  }
  return found;
}

function firstAtLeast(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}
