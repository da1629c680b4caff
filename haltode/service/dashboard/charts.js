// Plotly, in the page's colours. It is large, so it loads with the first chart.

import { h } from "./dom.js";

const PALETTE = [
  "#3b82d6",
  "#e8833a",
  "#2fa66a",
  "#d9534f",
  "#9570d1",
  "#a9795a",
  "#dc74b8",
  "#8a94a0",
  "#b0ad2c",
  "#25b1c4",
];

export const dark = matchMedia("(prefers-color-scheme: dark)");
export const color = (index) => PALETTE[index % PALETTE.length];
export const themed = (name) =>
  getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
export const swatch = (index) => h("span.swatch", { style: `background: ${color(index)}` });

// Plotly reads some HTML in its labels, and templates in some.
export const asText = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

// A long label keeps both its ends, since labels often differ in only one of them.
export function shortened(label, most) {
  const letters = [...label];
  if (letters.length <= most) return label;
  const half = Math.floor((most - 1) / 2);
  return `${letters.slice(0, half).join("")}…${letters.slice(-half).join("")}`;
}

export const baselineStyle = (color = themed("faint")) => ({
  name: "baseline",
  mode: "lines",
  line: { color, width: 1.5, dash: "dashdot" },
});

let loading;
function library() {
  return (loading ??= new Promise((resolve) => {
    const load = () => {
      const script = h("script", { src: "static/plotly.js", onload: () => resolve(window.Plotly) });
      script.onerror = () => setTimeout(load, 1000);
      document.head.append(script);
    };
    load();
  }));
}

// A card that stays hidden until it is first drawn, and frees its chart when the page is left.
export function chart(title, signal, kind = "section.card") {
  const [plot, caption] = [h("div.chart"), h("span.faint")];
  const card = h(kind, { hidden: true }, h("h3", {}, title, " ", caption), plot);
  const resized = new ResizeObserver(
    () => plot.data && plot.offsetWidth && Plotly.Plots.resize(plot),
  );
  signal.addEventListener("abort", () => {
    resized.disconnect();
    window.Plotly?.purge(plot);
  });

  async function draw(traces, layout) {
    const plotly = await library();
    if (signal.aborted) return;
    card.hidden = false;
    const axis = {
      gridcolor: themed("line"),
      zeroline: false,
      automargin: true,
      exponentformat: "SI",
    };
    const common = {
      font: { color: themed("faint"), family: "system-ui, sans-serif", size: 11 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 44, r: 8, t: 8, b: 28 },
      hoverlabel: {
        bgcolor: themed("card"),
        bordercolor: themed("line"),
        font: { color: themed("text") },
        namelength: 60,
      },
      showlegend: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger scrolls the page.
      ...layout,
    };
    for (const key of Object.keys(layout)) {
      if (/^[xy]axis/.test(key)) common[key] = { ...axis, ...layout[key] };
    }
    const config = { displayModeBar: false, showTips: false, doubleClick: "autosize" };
    await plotly.react(plot, traces, common, config);
    resized.observe(plot);
  }

  return { card, plot, caption, draw };
}

export const titled = (text) => ({ title: { text, standoff: 6 } });
