// The page of a sweep: its table, its accuracy against compute, and its jobs.

import { download, every, get, retrying } from "./api.js";
import { asText, baselineStyle, chart, color, dark, swatch, titled } from "./charts.js";
import { action, badge, counted, fill, h, heading, refill, select } from "./dom.js";
import { jobList } from "./jobs.js";
import { control, deletion, sweepProgress } from "./lists.js";
import { COSTS, MEASURES, describePoint, isShown, objectiveKey, pointsTable } from "./points.js";
import { remembered } from "./view.js";

const SCORES = ["validation_accuracy", "validation_rmse", "accuracy", "rmse", "loss"];
const GOALS = {
  accuracy: "the highest accuracy",
  evaluations: "the fewest field evaluations",
  rmse: "the lowest RMSE",
  mae: "the lowest MAE",
  task_loss: "the lowest task loss",
};
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down"];

export async function sweepPage(root, signal, id) {
  const path = `sweeps/${id}`;
  const { name, search } = await retrying(signal, () => get(path, signal));
  const [title, note, results] = [h("div.row"), h("p.note.bad"), h("div.sweep-table")];
  const costs = Object.fromEntries(COSTS.map((key) => [key, MEASURES[key]]));
  const cost = remembered("cost", select("Measure of compute", costs), draw);
  const tradeOff = chart("", signal);
  tradeOff.plot.classList.add("tall");
  const figureTitle = h("span");
  const figure = h("div", { hidden: true }, heading(figureTitle, cost), tradeOff.card);
  let [rows, tabled, drawn] = [[], null, null];

  async function refresh() {
    const sweep = await get(path, signal);
    refill(title, sweep.jobs, () => [
      h("h1", {}, name ?? `Sweep ${id.slice(0, 6)}`),
      badge(sweep.state),
      h("span", {}, sweepProgress(sweep)),
      h("span.grow"),
      h(
        "div.row",
        {},
        control(path, sweep, note, refresh),
        action("Download CSV", note, () => download(`${path}/table?format=csv`, `sweep-${id}.csv`)),
        deletion(path, sweep, "this sweep, with all its jobs and their models", note),
      ),
    ]);
    if (tabled !== JSON.stringify(sweep.jobs)) rows = await get(`${path}/table`, signal);
    tabled = JSON.stringify(sweep.jobs);
    refill(results, rows, () => rows.length > 0 && pointsTable(rows, search));
    draw(); // The table does not wait for Plotly to load.
  }

  async function draw() {
    // Settings are chosen by a search's objective, or else by validation if there is any.
    const objectives = (search?.objectives ?? []).filter((name) => name !== "evaluations");
    const score = [...objectives.map(objectiveKey), ...SCORES].find((key) => isShown(key, rows));
    figure.hidden = !score || !COSTS.some((key) => isShown(key, rows));
    if (figure.hidden) return;
    if (drawn === (drawn = JSON.stringify([tabled, cost.value, dark.matches]))) return;
    figureTitle.textContent = `${MEASURES[score]} against compute`;
    const levels = baselinesOf(rows, score);
    fill(
      tradeOff.caption,
      "The mean over seeds, with one standard deviation each way. The colours are the table's.",
      levels.length > 0 && " The dashed line is the baseline.",
    );
    const traces = rows.flatMap((row, place) =>
      row.metrics[score] && row.metrics[cost.value] ? [mark(row, place, cost.value, score)] : [],
    );
    const yaxis = {
      ...titled(MEASURES[score]),
      ...(score.endsWith("accuracy") && {
        tickformat: ".4~%",
        autorangeoptions: { clipmin: 0, clipmax: 1.02 },
      }),
    };
    await tradeOff.draw([...traces, ...levels.map(levelLine)], {
      xaxis2: { overlaying: "x", range: [0, 1], visible: false, fixedrange: true },
      xaxis: titled(`${MEASURES[cost.value]} for each sample`),
      yaxis,
    });
  }

  const jobs = jobList({ sweep: id }, signal);
  document.title = `${name ?? "sweep"} · haltode`;
  fill(
    root,
    title,
    note,
    search && h("p", {}, describeSearch(search)),
    heading("Mean ± standard deviation over seeds"),
    results,
    figure,
    jobs.element,
  );
  await Promise.all([every(2000, signal, refresh), jobs.running]);
}

function describeSearch({ trials, objectives }) {
  const goals = objectives.map((name) => GOALS[name]).join(" and ");
  const best = objectives.length > 1 ? " The best are those that no other beats in both." : "";
  return `A search of ${counted(trials, "trial")} for ${goals}, in validation.${best}`;
}

// Points have different baselines only if their data differ.
function baselinesOf(rows, score) {
  const key = score.replace(/^(validation_)?/, "$1baseline_");
  return [...new Set(rows.flatMap(({ metrics }) => metrics[key]?.mean ?? []))];
}

// It has an axis of its own, so that it spans the chart without widening it.
const levelLine = (level) => ({ ...baselineStyle(), x: [0, 1], y: [level, level], xaxis: "x2" });

function mark({ values, metrics }, place, cost, score) {
  const bar = ({ std }) => ({ type: "data", array: [std ?? 0], thickness: 1, color: color(place) });
  return {
    x: [metrics[cost].mean],
    y: [metrics[score].mean],
    error_x: bar(metrics[cost]),
    error_y: bar(metrics[score]),
    mode: "markers",
    marker: {
      color: color(place),
      size: 10,
      symbol: SYMBOLS[Math.floor(place / 10) % SYMBOLS.length],
    },
    text: [asText(describePoint(values))],
    hoverinfo: "x+y+text",
  };
}
