// Halting time and work against the samples' known difficulty, in the job's best evaluation.

import { every } from "./api.js";
import { chart, color, dark, titled } from "./charts.js";
import { count, h, heading } from "./dom.js";

const TITLES = { halt_time: "Halting time", evaluations: "Field evaluations" };

// `status` gives the job as it was last heard of.
export function difficulty(status, signal) {
  const panels = Object.entries(TITLES).map(([key, title]) => ({
    key,
    ...chart(`${title} against difficulty`, signal),
  }));
  const cards = h(
    "div.cards.pairs",
    {},
    panels.map((panel) => panel.card),
  );
  const when = h("span.faint");
  const element = h("div", { hidden: true }, heading("Do harder samples take more?", when), cards);
  let drawn = null;

  every(1000, signal, async () => {
    const result = status()?.result;
    const levels = result?.by_difficulty;
    if (!levels || drawn === (drawn = JSON.stringify([result.step, dark.matches]))) return;
    // A model without a solver has nothing but zeros to show.
    const telling = panels.filter(({ key }) => levels[`${key}_mean`].some(Boolean));
    element.hidden = !telling.length;
    when.textContent = `at step ${count(result.step)}`;
    for (const { key, caption, draw } of telling) {
      const correlation = result[`${key}_correlation`];
      caption.textContent =
        correlation === null ? "" : `rank correlation ${correlation.toFixed(2)}`;
      const means = {
        x: levels.difficulty,
        y: levels[`${key}_mean`],
        customdata: levels.samples,
        mode: "lines+markers",
        line: { color: color(0), width: 1.5 },
        hovertemplate: "mean %{y:.4g} of %{customdata} samples near %{x:.3g}<extra></extra>",
      };
      await draw([means], { xaxis: titled("Difficulty"), yaxis: titled(TITLES[key]) });
    }
  });
  return element;
}
