// Predictions beside the truth: a confusion matrix, predicted against true, or forecasts.

import { asText, baselineStyle, chart, color, shortened, themed, titled } from "./charts.js";
import { count, counted, fill, h, heading, number } from "./dom.js";
import { drawEquations } from "./equations.js";
import { score } from "./results.js";
import { onSnapshot } from "./track.js";

const CELL = 30; // The least width of a confusion matrix's cell, in pixels.
const LETTER = 7; // about the width of one in a label
const LONGEST_LABEL = 41;

// `status` gives the job as it was last heard of.
export function fit(id, track, status, signal) {
  const [caption, cards, charts] = [h("span.faint"), h("div.cards.pairs"), new Map()];
  const element = h("div", { hidden: true }, heading("How well it fits", caption), cards);

  // A chart is kept from one snapshot to the next, and with it the visitor's zoom.
  function panel(title) {
    if (!charts.has(title)) {
      charts.set(title, chart(title, signal));
      cards.append(charts.get(title).card);
    }
    return charts.get(title);
  }

  const view = { first: 0 };
  const hasBegun = () => track.step.loss.x.length > 0;
  onSnapshot(`jobs/${id}/fit`, status, hasBegun, signal, async (snapshot) => {
    element.hidden = false;
    if (snapshot.equations) return drawEquations(panel, caption, snapshot, view);
    const { samples, failed, step, confusion, targets = [], series } = snapshot;
    const things = counted(samples, `${track.evaluatedOn} ${series ? "series" : "sample"}`);
    const failures = failed > 0 && `; ${count(failed)} failed, and are left out of the errors`;
    const baseline = track.baselines.eval;
    const toBeat = baseline && `. The baseline, ${baseline.name}, has ${score(baseline)}`;
    fill(caption, `${things} at step ${count(step)}`, failures, toBeat);
    if (confusion) await drawConfusion(panel("Confusion matrix"), confusion);
    for (const [place, target] of targets.entries()) {
      const title = `${series ? "Forecasts of" : "Predicted against true"} ${target.name}`;
      const own = panel(title);
      own.caption.textContent = describeError(target);
      await (series ? drawForecasts(own, snapshot, place) : drawAgainstTrue(own, target));
    }
  });
  return element;
}

function describeError({ rmse, relative_error }) {
  const spread =
    relative_error === null ? "" : `, ${(100 * relative_error).toFixed(1)}% of its spread`;
  return rmse === null ? "" : `RMSE ${number(rmse)}${spread}`;
}

// It scrolls sideways rather than be squeezed. Classes too many or too long to head their columns
// are numbered.
function drawConfusion({ draw, caption, card, plot }, { rows, columns, counts }) {
  const isSquare = JSON.stringify(rows) === JSON.stringify(columns);
  const isNumbered = isSquare && columns.join("").length > 40;
  const suffix = (place) => (isNumbered ? ` (${place + 1})` : "");
  const sides = rows.map((label, place) => shortened(label, LONGEST_LABEL) + suffix(place));
  const heads = isNumbered ? columns.map((_, place) => `(${place + 1})`) : columns;
  const widest = (labels) => LETTER * Math.max(...labels.map((label) => label.length));
  const cell = Math.max(CELL, widest(counts.flat().map(count)));
  plot.style.minWidth = `${widest(sides) + cell * columns.length + 40}px`;
  plot.style.height = `${Math.max(360, 22 * rows.length + 60)}px`;
  card.classList.add("scrolling");
  caption.textContent = "shaded by the share of the row";
  const total = (row) => row.reduce((sum, own) => sum + own) || 1;
  const cells = {
    type: "heatmap",
    z: counts.map((row) => row.map((own) => own / total(row))),
    text: counts.map((row) => row.map((own) => (own ? count(own) : ""))),
    texttemplate: "%{text}",
    customdata: rows.map((row) => columns.map((column) => asText(`${row} → ${column}`))),
    hovertemplate: "%{customdata}<br>%{z:.1%} of the row<extra></extra>",
    colorscale: [
      [0, themed("page")],
      [1, themed("accent")],
    ],
    zmin: 0,
    zmax: 1,
    xgap: 1,
    ygap: 1,
    showscale: false,
  };
  const axis = (title, names) => ({
    ...titled(isSquare ? title : ""),
    tickvals: names.map((_, place) => place),
    ticktext: names.map(asText),
    showgrid: false,
    fixedrange: true,
  });
  const yaxis = { ...axis("True", sides), autorange: "reversed" };
  const xaxis = { ...axis("Predicted", heads), tickangle: isNumbered ? 0 : "auto" };
  return draw([cells], { xaxis, yaxis });
}

function drawAgainstTrue({ draw }, target) {
  const ends = [Math.min(...target.true), Math.max(...target.true)];
  const dots = {
    x: target.true,
    y: target.predicted,
    mode: "markers",
    marker: { color: color(0), size: 5, opacity: 0.6 },
    hovertemplate: "%{y:.5g} for %{x:.5g}<extra></extra>",
  };
  const line = { color: themed("faint"), width: 1 };
  const diagonal = { x: ends, y: ends, mode: "lines", line, hoverinfo: "skip" };
  return draw([dots, diagonal], {
    xaxis: titled("True"),
    yaxis: titled("Predicted"),
    uirevision: true,
  });
}

// Each series has a strip of its own, from the best at the top to the worst.
function drawForecasts({ draw, plot }, { series, dates, time }, target) {
  const layout = {
    grid: { rows: series.length, columns: 1, pattern: "independent", ygap: 0.3 },
    showlegend: true,
    legend: { orientation: "h", x: 0.5, xanchor: "center", y: 1, yanchor: "bottom" },
  };
  const styles = {
    given: { mode: "markers", marker: { color: color(1), size: 6, symbol: "circle-open" } },
    measured: { mode: "markers", marker: { color: themed("text"), size: 4 } },
    baseline: baselineStyle(),
    forecast: { mode: "lines", line: { color: color(0), width: 2 } },
  };
  const moment = (seconds) => (dates ? new Date(1000 * seconds).toISOString() : seconds);
  const traces = series.flatMap((one, place) => {
    const axis = place ? place + 1 : "";
    const label = [one.name && asText(shortened(one.name, 17)), !one.forecast && "failed"].filter(
      Boolean,
    );
    layout[`xaxis${axis}`] = titled(place === series.length - 1 ? asText(time) : "");
    layout[`yaxis${axis}`] = titled(label.join(": "));
    return Object.keys(styles)
      .filter((name) => one[name])
      .map((name) => ({
        ...styles[name],
        x: one[name].times.map(moment),
        y: one[name].values[target],
        xaxis: `x${axis}`,
        yaxis: `y${axis}`,
        name,
        legendgroup: name,
        showlegend: place === 0,
      }));
  });
  plot.style.height = `${Math.max(360, 130 * series.length)}px`;
  return draw(traces, { ...layout, uirevision: JSON.stringify(series.map((one) => one.name)) });
}
