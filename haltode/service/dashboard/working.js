// A sequence or a grid being worked out: its inputs, its answer over time, and the truth.

import { fill, h, number } from "./dom.js";

const TITLES = { median: "A typical sample", last: "The sample that stops last" };

export function showWorking(card, samples) {
  const parts = Object.entries(samples).map(([which, sample]) => [
    h("h3", {}, `${TITLES[which]}, worked out `, h("span.faint", {}, captionOf(sample))),
    h(sample.places.length === 1 ? "div.working" : "div.working.grids", {}, layersOf(sample)),
  ]);
  fill(card, parts).hidden = !parts.length;
}

function captionOf({ stop, places, truth, answers }) {
  const shown = [truth.values.length, truth.values[0].length].slice(-places.length);
  const cut = String(shown) === String(places) ? "" : `, of which ${shown.join(" × ")} are shown`;
  const key = answers[0].wrong ? "; orange is wrong" : "";
  return `${places.join(" × ")} places${cut}; it stops at ${number(stop)}${key}`;
}

function layersOf({ inputs, answers, truth }) {
  const ofAnswers = rangeOf([truth, ...answers]);
  return [
    inputs.map((input) => layer(input.name, input, rangeOf([input]), "given")),
    answers.map((answer) => layer(`t = ${number(answer.time)}`, answer, ofAnswers, "answer")),
    layer(`true ${truth.name}`, truth, ofAnswers, "given"),
  ];
}

function rangeOf(layers) {
  const all = layers.flatMap(({ values }) => values.flat());
  return [Math.min(...all), Math.max(...all)];
}

// A place is shaded by its value, which it also shows if that is one digit.
function layer(label, { values, wrong }, [low, high], kind) {
  const cell = (value, isWrong) =>
    h(
      isWrong ? "span.wrong" : "span",
      { title: String(value), style: `--share: ${(value - low) / (high - low || 1)}` },
      /^\d$/.test(value) && values.length === 1 ? String(value) : "",
    );
  const cells = values.flatMap((row, i) => row.map((value, j) => cell(value, wrong?.[i][j])));
  const places = h("div.places", { style: `--columns: ${values[0].length}` }, cells);
  return h(`figure.${kind}`, {}, h("figcaption", { title: label }, label), places);
}
