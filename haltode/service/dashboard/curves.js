// The curves of one run or of several, all zoomed to the same steps.

import { every } from "./api.js";
import { asText, baselineStyle, chart, color, dark, swatch } from "./charts.js";
import { pause } from "./connection.js";
import { fill, h, heading, percent } from "./dom.js";
import { score } from "./results.js";
import { FIGURES, thin } from "./track.js";

const POINTS = 300;
const MARKED = 60;
const DASHES = { step: "solid", eval: "dot", validation: "dash" };
const OF_HALTING = ["ponder_loss", "halt_time_mean"];
const SHARES = ["accuracy", "exact_match"];
const SCORES = ["loss", "rmse", ...SHARES]; // Any other figure is left out while it is all zero.

// Each of the `runs` has a `track` and a `label`. Its track may be replaced.
export function curves(runs, signal) {
  const panels = Object.entries(FIGURES).map(([key, title]) => ({ key, ...chart(title, signal) }));
  const logarithmic = h("input", { type: "checkbox" });
  const key = h("span.faint");
  const element = h(
    "div",
    { hidden: true },
    heading("Curves", key, h("label", {}, logarithmic, " Logarithmic losses")),
    h(
      "div.cards",
      {},
      panels.map((panel) => panel.card),
    ),
    h(
      "p.faint",
      {},
      "Drag to zoom, and double-click to zoom out. Where steps crowd, a line is their mean and a band their range.",
    ),
  );
  let [range, drawn] = [null, null];

  function zoom(change) {
    if (change["xaxis.autorange"]) range = null;
    else if ("xaxis.range[0]" in change)
      range = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    else return;
    drawn = null;
  }

  async function draw() {
    const facts = JSON.stringify([
      runs.map((run) => run.track.seq),
      range,
      logarithmic.checked,
      dark.matches,
    ]);
    if (facts === drawn) return;
    drawn = facts;
    element.hidden = !runs.some((run) => run.track.step.loss.x.length);
    if (element.hidden) return;
    fill(key, legend(runs));
    const last = Math.max(...runs.map((run) => run.track.step.loss.x.at(-1) ?? 0));
    for (const panel of panels) {
      const traces = runs.flatMap((run, index) =>
        tracesOf(run, panel.key, range, runs.length > 1 ? index : null),
      );
      const isFlat =
        !SCORES.includes(panel.key) && !runs.some((run) => run.track.nonzero.has(panel.key));
      if (!traces.length || isFlat || signal.aborted) {
        panel.card.hidden = true;
        continue;
      }
      const isNew = !panel.plot.data;
      fill(panel.caption, baselineCaption(runs, panel.key));
      await panel.draw([...baselinesOf(runs, panel.key, last), ...traces], {
        hovermode: "x unified",
        xaxis: { range: range ? [...range] : [-0.02 * last, 1.03 * last], hoverformat: ",d" },
        yaxis: {
          type: logarithmic.checked && panel.key.endsWith("loss") ? "log" : "linear",
          fixedrange: true,
          tickformat: SHARES.includes(panel.key) ? ".4~%" : ".4~g",
        },
      });
      if (isNew) panel.plot.on?.("plotly_relayout", zoom);
      await pause(0); // One chart at a time, so that the page never stalls.
    }
    if (!range) await pause(500); // A live job has news at every moment.
  }

  every(100, signal, draw);
  return element;
}

function legend(runs) {
  if (runs.length > 1)
    return "Lines are training batches, dots are evaluations, and dashes are validation.";
  const names = [
    "training batch",
    runs[0].track.evaluatedOn,
    ...(runs[0].track.validation.loss.x.length ? ["validation"] : []),
  ];
  return names.map((name, index) =>
    h("span", { style: "margin-right: 12px" }, swatch(index), name),
  );
}

function baselineCaption(runs, key) {
  const found = runs.map((run) => run.track.baselines.eval).filter((own) => own?.[key] != null);
  if (!found.length) return null;
  const facts =
    runs.length > 1 ? "" : ` ${SHARES.includes(key) ? percent(found[0][key]) : score(found[0])}`;
  return [h("span.swatch.baseline"), `baseline${facts}`];
}

// A level line for each different baseline. Only a lone run shows that of validation too.
function baselinesOf(runs, key, last) {
  const levels = new Map();
  for (const { track } of runs) {
    const { eval: tested, validation } = track.baselines;
    if (runs.length === 1) levels.set(validation?.[key], ["baseline, validation", color(2)]);
    levels.set(tested?.[key], [`baseline, ${track.evaluatedOn}`]);
  }
  return [...levels]
    .filter(([level]) => level != null)
    .map(([level, [name, own]]) => ({
      ...baselineStyle(own),
      x: [0, last],
      y: [level, level],
      name,
    }));
}

// A lone run has a colour for each split. In an overlay, each run has one, chosen by its `place`.
function tracesOf({ track, label }, key, range, place) {
  if (track.isPlainFit && OF_HALTING.includes(key)) return [];
  return Object.keys(DASHES).flatMap((split, index) => {
    if (!track[split][key].x.length) return [];
    const { x, mean, low, high, size } = thin(track[split][key], range, POINTS);
    const [own, isStep] = [color(place ?? index), split === "step"];
    const what = { step: "training batch", eval: track.evaluatedOn, validation: "validation" }[
      split
    ];
    const line = {
      x,
      y: mean,
      name: place === null ? what : asText(`${label}, ${what}`),
      mode: x.length <= (isStep ? 1 : MARKED) ? "lines+markers" : "lines",
      line: { color: own, width: 1.5, dash: place === null ? "solid" : DASHES[split] },
      marker: { size: 6 },
    };
    if (size <= 1 || place !== null) return [line];
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    return [
      { ...edge, y: low },
      { ...edge, y: high, fill: "tonexty", fillcolor: `${own}38` },
      line,
    ];
  });
}
