// The page of several runs overlaid, with the keys in which their configs differ.

import { every, get, retrying, unlessDeleted } from "./api.js";
import { swatch } from "./charts.js";
import { curves } from "./curves.js";
import { badge, counted, fill, flatten, h, number, plain, refill, table } from "./dom.js";
import { MOST_OVERLAID } from "./jobs.js";
import { link } from "./lists.js";
import { briefResult, score } from "./results.js";
import { Track } from "./track.js";

const COSTS = { halt_time_mean: "Halting time", evaluations_mean: "Field evaluations" };

export async function comparePage(root, signal, list) {
  const asked = [...new Set(list.split(","))];
  // A run's `job` is its latest status, or null once it has been deleted.
  const runs = asked.slice(0, MOST_OVERLAID).map((id) => ({ id, job: null, track: new Track() }));
  const summary = h("div");

  async function update(run) {
    run.job = await get(`jobs/${run.id}`, signal).catch(unlessDeleted);
    if (run.job) {
      run.label = `${run.id.slice(0, 6)} ${run.job.name}`;
      run.track.keepUpWith(run.job, signal);
    } else {
      run.track = new Track();
    }
  }

  async function refresh() {
    await Promise.all(runs.map(update));
    const facts = runs.map(
      ({ job }) => job && [job.state, job.result, job.step > job.result?.step],
    );
    refill(summary, facts, () => summaryOf(runs));
  }

  await retrying(signal, refresh);
  const leftOut = asked.length > runs.length;
  fill(
    root,
    leftOut && h("p.note", {}, `Only the first ${runs.length} of ${asked.length} jobs are shown.`),
    summary,
    curves(runs, signal),
  );
  await every(2000, signal, refresh);
}

function summaryOf(runs) {
  const jobs = runs.map((run) => run.job).filter(Boolean);
  const configs = new Map(jobs.map((job) => [job, new Map(flatten(job.config))]));
  const keys = new Set([...configs.values()].flatMap((config) => [...config.keys()]));
  const valueOf = (job, key) => plain(configs.get(job).get(key));
  const varied = [...keys].filter(
    (key) => key !== "name" && new Set(jobs.map((job) => valueOf(job, key))).size > 1,
  );
  const costs = Object.keys(COSTS).filter((key) => jobs.some((job) => job.result?.[key]));
  const head = ["Job", "State", "Result", "Baseline", ...costs.map((key) => COSTS[key]), ...varied];

  function row({ id, job }, place) {
    if (!job) {
      const why = "It has been deleted, with its result and its curves.";
      return h(
        "tr",
        {},
        h("td", {}, h("code.faint", {}, id.slice(0, 6))),
        h("td", {}, badge("deleted")),
        h("td.faint", { colSpan: head.length - 2 }, why),
      );
    }
    const cells = [
      badge(job.state),
      briefResult(job),
      score(job.result?.baseline),
      ...costs.map((key) => number(job.result?.[key])),
      ...varied.map((key) => h("code", {}, valueOf(job, key))),
    ];
    return h(
      "tr",
      {},
      h("td.name.long", {}, swatch(place), link("jobs", id, job.name)),
      cells.map((cell) => h("td", {}, cell)),
    );
  }

  const differences = varied.length
    ? "The table has every key in which their configs differ."
    : "Their configs are the same.";
  return [
    h("h1", {}, counted(jobs.length, "run")),
    h("p.faint", {}, jobs.length > 1 && differences),
    table(head, h("tbody", {}, runs.map(row))),
  ];
}
