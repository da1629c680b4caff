// Fitted equations: each series over its measurements, hidden states, residuals, and nets.

import { asText, color, shortened, themed, titled } from "./charts.js";
import { count, counted, fill, h } from "./dom.js";

const PAGE = 12; // series

// `panel` gives the chart of a title. `view` keeps the first series in view between snapshots.
export async function drawEquations(panel, caption, snapshot, view) {
  const { samples, failed, step, equations: fit } = snapshot;
  const shown = fit.series.slice(view.first, view.first + PAGE);
  const end = view.first + shown.length;
  const turn = (label, first) =>
    h(
      "button",
      { onclick: () => drawEquations(panel, caption, snapshot, Object.assign(view, { first })) },
      label,
    );
  fill(
    caption,
    shown.length < fit.series.length && `${view.first + 1} to ${end} of `,
    fit.series.length < samples && `${fit.series.length} of `,
    `${counted(samples, "series")} at step ${count(step)}`,
    failed > 0 && `; ${count(failed)} failed`,
    " ",
    view.first > 0 && turn("Earlier series", view.first - PAGE),
    end < fit.series.length && turn("Later series", end),
  );
  for (const [place, name] of fit.targets.entries())
    await drawFits(panel(`Fit of ${name}`), fit, shown, place);
  for (const net of fit.nets) await drawNet(panel(`Learned ${net.name}`), net);
  for (const [place, name] of fit.hidden.entries())
    await drawHidden(panel(`Hidden state ${name}`), fit, shown, place);
  for (const [place, name] of fit.targets.entries())
    await drawResiduals(panel(`Residuals of ${name}`), fit, place);
}

const timesOf = ({ times }, { dates }) =>
  dates ? times.map((seconds) => new Date(1000 * seconds).toISOString()) : times;
const timeAxis = (fit, title = fit.time) => ({
  ...titled(asText(title)),
  ...(fit.log_time && { type: "log" }),
});
const label = (one) => asText(shortened(one.name, 17));
const ABOVE = { orientation: "h", x: 0.5, xanchor: "center", y: 1, yanchor: "bottom" };

function drawFits({ draw, plot, card }, fit, shown, target) {
  const columns = Math.min(shown.length, innerWidth < 700 ? 2 : 4);
  const rows = Math.ceil(shown.length / columns);
  const layout = {
    grid: { rows, columns, pattern: "independent", xgap: 0.25, ygap: 0.3 },
    showlegend: true,
    legend: ABOVE,
  };
  const styles = {
    fit: { mode: "lines", line: { color: color(0), width: 2 } },
    measured: { mode: "markers", marker: { color: themed("text"), size: 5 } },
    held_out: { mode: "markers", marker: { color: color(1), size: 6, symbol: "circle-open" } },
  };
  const inLegend = new Set();
  const traces = shown.flatMap((one, place) => {
    const axis = place ? place + 1 : "";
    layout[`xaxis${axis}`] = timeAxis(fit, place >= shown.length - columns ? fit.time : "");
    layout[`yaxis${axis}`] = titled(
      [label(one), one.failed && "failed"].filter(Boolean).join(": "),
    );
    return Object.keys(styles)
      .filter((name) => one[name].times.length)
      .map((name) => ({
        ...styles[name],
        x: timesOf(one[name], fit),
        y: one[name].values[target],
        xaxis: `x${axis}`,
        yaxis: `y${axis}`,
        name: name.replace("_", " "),
        legendgroup: name,
        showlegend: !inLegend.has(name) && Boolean(inLegend.add(name)),
      }));
  });
  card.classList.toggle("whole", fit.series.length > 1);
  plot.style.height = `${Math.max(300, 180 * rows)}px`;
  return draw(traces, { ...layout, uirevision: JSON.stringify(shown.map(({ name }) => name)) });
}

function drawHidden({ draw, plot }, fit, shown, state) {
  const traces = shown.map((one) => ({
    x: timesOf(one.hidden, fit),
    y: one.hidden.values[state],
    name: label(one),
    mode: "lines",
    line: { color: color(fit.series.indexOf(one)), width: 1.5 },
  }));
  plot.style.height = "300px";
  return draw(traces, { xaxis: timeAxis(fit), yaxis: {}, showlegend: shown.length > 1 });
}

// Against the time, where a pattern shows a missing term; and against the fitted value, where a fan
// shows the other kind of errors.
function drawResiduals({ draw, plot, caption }, fit, target) {
  const traces = fit.series.flatMap((one, place) => {
    const { values } = one.residuals;
    const marker = { color: color(place), size: 5, opacity: 0.8 };
    const dots = { y: values[target], name: label(one), mode: "markers", marker };
    return [
      { ...dots, x: timesOf(one.residuals, fit) },
      { ...dots, x: values[fit.targets.length + target], xaxis: "x2" },
    ];
  });
  caption.textContent = fit.proportional[target] ? "log(measured / fitted)" : "measured − fitted";
  plot.style.height = "300px";
  return draw(traces, {
    xaxis: { ...timeAxis(fit), domain: [0, 0.48] },
    xaxis2: { ...titled("Fitted"), domain: [0.52, 1] },
    yaxis: { zeroline: true, zerolinecolor: themed("faint") },
    uirevision: true,
  });
}

function drawNet({ draw, plot, caption }, { arguments: names, axes, values, visited }) {
  const isCurve = names.length === 1;
  const learned = isCurve
    ? { x: axes[0], y: values[0], mode: "lines", line: { color: color(0), width: 2 } }
    : {
        type: "heatmap",
        x: axes[0],
        y: axes[1],
        z: values,
        zsmooth: "best",
        colorscale: "Viridis",
      };
  const marker = { color: isCurve ? themed("text") : "white", size: 4 };
  const held = names.length > 2 ? ", and its other arguments are at their medians" : "";
  caption.textContent = `dots show where the data are${held}`;
  plot.style.height = "300px";
  return draw(
    [
      { ...learned, name: "net" },
      { x: visited[0], y: visited[1], name: "data", mode: "markers", marker },
    ],
    { xaxis: titled(asText(names[0])), yaxis: titled(asText(names[1] ?? "net")), uirevision: true },
  );
}
