// When the samples stop: over training, by class, as images, as they are worked out, and over the plane.

import { every } from "./api.js";
import { asText, chart, color, dark, shortened, themed, titled } from "./charts.js";
import { count, counted, fill, h, heading, number } from "./dom.js";
import { onSnapshot } from "./track.js";
import { showWorking } from "./working.js";

const BINS = 48;
const LONGEST_LABEL = 25;
const TIME = "Halting time";

// `status` gives the job as it was last heard of.
export function halting(id, track, status, signal) {
  const history = chart("Halting times over training", signal);
  const classes = chart("Halting times by class", signal);
  const map = chart("Halting map", signal, "section.card.whole");
  const images = h("section.card.whole", { hidden: true });
  const working = h("section.card.whole", { hidden: true });
  const cards = h("div.cards.pairs", {}, history.card, classes.card, images, working, map.card);
  const element = h("div", { hidden: true }, heading("When samples stop"), cards);
  let drawn = null;

  every(1000, signal, async () => {
    const { length } = track.histograms;
    if (!length || drawn === (drawn = JSON.stringify([length, dark.matches]))) return;
    element.hidden = false;
    await drawHistory(history, track.histograms);
  });
  const halts = () => track.histograms.length > 0;
  onSnapshot(`jobs/${id}/halting`, status, halts, signal, async (snapshot) => {
    element.hidden = false;
    const when = `${counted(snapshot.samples, `${track.evaluatedOn} sample`)} at step ${count(snapshot.step)}`;
    classes.caption.textContent = `${when}; the ticks are means`;
    await drawClasses(classes, snapshot.classes);
    if (snapshot.images) showImages(images, snapshot.images);
    if (snapshot.working) showWorking(working, snapshot.working);
    if (snapshot.map) await drawMap(map, snapshot);
  });
  return element;
}

const edgesOf = (low, high, bins) =>
  Array.from({ length: bins + 1 }, (_, i) => low + ((high - low) * i) / bins);

// The share of a histogram's samples below a time. Each step has bins of its own.
function shareBelow({ low, high, counts }, time) {
  const place = ((time - low) / (high - low)) * counts.length;
  const below = counts.reduce(
    (sum, own, bin) => sum + own * Math.min(1, Math.max(0, place - bin)),
    0,
  );
  return below / counts.reduce((sum, own) => sum + own);
}

function drawHistory({ draw, caption }, histograms) {
  const edges = edgesOf(
    Math.min(...histograms.map((x) => x.low)),
    Math.max(...histograms.map((x) => x.high)),
    BINS,
  );
  const columns = histograms.map((histogram) => {
    const below = edges.map((edge) => shareBelow(histogram, edge));
    const shares = below.slice(1).map((share, bin) => share - below[bin]);
    const fullest = Math.max(...shares);
    return shares.map((share) => share / fullest);
  });
  const steps = histograms.map((x) => x.step);
  caption.textContent = "a batch in each column, and its mean";
  const colorscale = [
    [0, themed("card")],
    [1, themed("accent")],
  ];
  const shades = {
    type: "heatmap",
    x: [0, ...steps],
    y: edges,
    z: columns,
    transpose: true,
    colorscale,
  };
  const means = { x: steps, y: histograms.map((x) => x.mean), mode: "lines", name: "mean" };
  return draw(
    [
      { ...shades, showscale: false, hoverinfo: "skip" },
      { ...means, line: { color: color(1), width: 1.5 } },
    ],
    { xaxis: titled("Step"), yaxis: titled(TIME), hovermode: "x unified", uirevision: true },
  );
}

function drawClasses({ draw }, classes) {
  const traces = classes.flatMap(({ label, low, high, counts, mean }, place) => {
    const [width, fullest] = [(high - low) / counts.length, Math.max(...counts)];
    const bars = {
      type: "bar",
      x: counts.map((_, bin) => low + (bin + 0.5) * width),
      y: counts.map((own) => (0.88 * own) / fullest),
      base: place,
      width,
      customdata: counts,
      name: asText(label),
      marker: { color: color(place), line: { width: 0 } },
      hovertemplate: "%{customdata} stop near %{x:.3g}",
    };
    const tick = { x: [mean, mean], y: [place, place + 0.88], mode: "lines", name: bars.name };
    return [
      bars,
      { ...tick, line: { color: themed("text"), width: 1.5 }, hovertemplate: "mean %{x:.4g}" },
    ];
  });
  const names = {
    tickvals: classes.map((_, place) => place + 0.44),
    ticktext: classes.map((own) => asText(shortened(own.label, LONGEST_LABEL))),
  };
  const yaxis = { ...names, showgrid: false, fixedrange: true, ticklabelstandoff: 6 };
  return draw(traces, { barmode: "overlay", xaxis: titled(TIME), yaxis, uirevision: true });
}

function showImages(card, ends) {
  const figure = ({ time, label, predicted, ...image }) => {
    const wrong = predicted !== null && predicted !== label;
    const name = h(
      wrong ? "div.wrong" : "div.faint",
      {},
      label,
      wrong && `, taken for ${predicted}`,
    );
    return h("figure", {}, picture(image), h("figcaption", {}, `T* ${number(time)}`, name));
  };
  const rows = Object.entries(ends).map(([end, images]) => [
    h("h3", {}, `The images that stop ${end}`),
    h("div.images", {}, images.map(figure)),
  ]);
  fill(card, rows).hidden = false;
}

function picture({ shape: [height, width, channels], pixels }) {
  const [bytes, image] = [atob(pixels), new ImageData(width, height)];
  for (let i = 0; i < image.data.length; i++) {
    image.data[i] =
      i % 4 === 3 ? 255 : bytes.charCodeAt((i >> 2) * channels + ((i % 4) % channels));
  }
  const canvas = h("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function drawMap({ draw, caption }, { map, classes }) {
  caption.textContent = `the halting time of a sample that starts at each point${map.paths.length ? ", and some paths to their stops (×)" : ""}`;
  const ground = {
    type: "heatmap",
    x: map.x,
    y: map.y,
    z: map.time,
    zsmooth: "best",
    colorscale: dark.matches
      ? [
          [0, "#14171c"],
          [1, "#7f8896"],
        ]
      : [
          [0, "#fbfbfc"],
          [1, "#7b8492"],
        ],
    colorbar: { thickness: 10, outlinewidth: 0, title: { text: TIME, side: "right" } },
    hovertemplate: "T* %{z:.3g} from (%{x:.3g}, %{y:.3g})<extra></extra>",
  };
  const xy = (points) => ({
    x: points.map((point) => point[0]),
    y: points.map((point) => point[1]),
  });
  const traces = classes.flatMap(({ label }, place) => {
    const paths = map.paths.filter((_, i) => map.path_labels[i] === label);
    const common = {
      name: asText(label),
      legendgroup: String(place),
      hoverinfo: "skip",
      showlegend: false,
    };
    const dot = { color: color(place), size: 6, line: { color: themed("card"), width: 0.5 } };
    const cross = { symbol: "x-thin", size: 7, line: { color: color(place), width: 2 } };
    return [
      {
        ...common,
        ...xy(map.points.filter((_, i) => map.labels[i] === label)),
        mode: "markers",
        marker: dot,
        showlegend: true,
      },
      {
        ...common,
        ...xy(paths.flatMap((path) => [...path, [null, null]])),
        mode: "lines",
        line: { color: color(place), width: 1.2 },
      },
      { ...common, ...xy(paths.map((path) => path.at(-1))), mode: "markers", marker: cross },
    ];
  });
  const [across, up] = [map.x, map.y].map((values) => values.at(-1) - values[0]);
  const axis = (name, values) => ({
    ...titled(asText(name)),
    range: [values[0], values.at(-1)],
    constrain: "domain",
    showgrid: false,
  });
  const alike = across < 3 * up && up < 3 * across; // Otherwise they are in different units.
  return draw([ground, ...traces], {
    xaxis: axis(map.axes[0], map.x),
    yaxis: { ...axis(map.axes[1], map.y), scaleanchor: "x", scaleratio: alike ? 1 : across / up },
    showlegend: true,
    legend: { orientation: "h", x: 0.5, xanchor: "center", y: 1, yanchor: "bottom" },
    uirevision: true,
  });
}
