// The page of one job.

import { download, every, get } from "./api.js";
import { curves } from "./curves.js";
import { difficulty } from "./difficulty.js";
import {
  action,
  badge,
  count,
  counted,
  duration,
  fill,
  flatten,
  h,
  moment,
  number,
  percent,
  plain,
  refill,
} from "./dom.js";
import { estimates } from "./estimates.js";
import { fit } from "./fit.js";
import { halting } from "./halting.js";
import { control, deletion } from "./lists.js";
import { predicting } from "./predict.js";
import { DOUBTS, score } from "./results.js";
import { Track } from "./track.js";

const VERDICTS = [...DOUBTS, "baseline"]; // the warnings that are about the result
const SAMPLES = { trajectory: "segment", equations: "series" };

export async function jobPage(root, signal, id) {
  const [path, track, pace] = [`jobs/${id}`, new Track(), []];
  const [title, notes, note, facts] = [h("div.row"), h("div"), h("p.note.bad"), h("dl.card.facts")];
  const [shortfall, evaluation] = [h("div"), h("div")];
  const [config, predictions] = [h("pre"), predicting(id, signal)];
  let job;
  const [losses, fitted] = [curves([{ track }], signal), fit(id, track, () => job, signal)];

  function buttons() {
    const save = (label, route, name) =>
      action(label, note, () => download(`${path}/${route}`, name));
    return [
      control(path, job, note, refresh),
      job.state === "succeeded" && save("Download model", "model", `model-${id}.safetensors`),
      job.state !== "succeeded" &&
        job.step > 0 &&
        save("Download checkpoint", "model?checkpoint=last", `last-${id}.safetensors`),
      job.step > 0 && save("Download CSV", "metrics.csv", `metrics-${id}.csv`),
      job.state === "succeeded" && h("a.button", { href: `#/new/${id}/fine-tune` }, "Fine-tune"),
      h("a.button", { href: `#/new/${id}` }, "Edit a copy"),
      deletion(path, job, "this job, with its records and its model", note),
    ];
  }

  async function refresh() {
    job = await get(path, signal);
    track.keepUpWith(job, signal);
    predictions.update(job);
    // Of equations, the fit is the result, and the losses are only how it was reached.
    if (job.config.model.kind === "equations" && losses.nextSibling === fitted)
      losses.before(fitted);
    document.title = `${job.name} · haltode`;
    refill(title, [job.state, job.step > 0], () => [
      h("h1", {}, job.name),
      badge(job.state),
      h("span.grow"),
      h("div.row", {}, buttons()),
    ]);
    const verdicts = VERDICTS.flatMap((name) => track.warnings.get(name)?.text ?? []);
    const warnings = [...track.warnings].filter(([name]) => !VERDICTS.includes(name));
    refill(shortfall, verdicts, () => verdicts.map((text) => h("p.note.prominent", {}, text)));
    const said = [
      job.waiting_for && `Waiting for ${job.waiting_for}.`,
      job.run?.data.notice,
      ...caveats(job, track),
      ...warnings.map(([, { step, text }]) => `At step ${count(step)}: ${text}`),
    ];
    refill(notes, [job.error, said], () => [
      h("p.note.bad", {}, job.error),
      said.filter(Boolean).map((text) => h("p.note", {}, text)),
    ]);
    const listed = factsOf(job, secondsLeft(job, pace));
    refill(facts, listed, () => listed.map(fact));
    refill(evaluation, [job.result, job.state], () => [evaluationOf(job), estimates(job.result)]);
    refill(config, 0, () =>
      flatten(job.config)
        .map(([key, value]) => `${key}: ${plain(value)}\n`)
        .join(""),
    );
  }

  const pictures = [
    losses,
    fitted,
    predictions.element,
    halting(id, track, () => job, signal),
    difficulty(() => job, signal),
  ];
  fill(
    root,
    title,
    note,
    shortfall,
    notes,
    evaluation,
    facts,
    pictures,
    h("details.card", {}, h("summary", {}, "Config"), config),
  );
  await every(1000, signal, refresh);
}

// Estimates the time left from the steps of the last half minute, which `pace` remembers.
function secondsLeft(job, pace) {
  const endsByItself = job.config.optimizer?.name === "least_squares";
  if (job.state !== "running" || !job.run || endsByItself) return void (pace.length = 0);
  pace.push([performance.now() / 1000, job.step]);
  if (pace.length > 30) pace.shift();
  const [[then, earlier], [now, step]] = [pace[0], pace.at(-1)];
  return step > earlier
    ? ((job.run.total_steps - step) * (now - then)) / (step - earlier)
    : undefined;
}

// What a reader must know before trusting the result.
function caveats({ result, run, step }, track) {
  if (!result) return [];
  const what = run.kind === "trajectory" ? "forecast" : "solve";
  const fate = "accuracy" in result ? "count as wrong" : "are left out of the error";
  return [
    result.failed_rows > 0 &&
      `${count(result.failed_rows)} of ${counted(result.samples, what)} failed, and ${fate}.`,
    track.stoppedEarly && `It stopped early, at step ${count(step)}: ${track.stoppedEarly}.`,
  ];
}

const fact = ([name, value, href]) =>
  h("div", {}, h("dt", {}, name), h("dd", {}, href ? h("a", { href }, value) : value));

// The result's figures stand apart, under their own step, which need not be the job's latest.
function evaluationOf({ result, run, state }) {
  if (!result) return null;
  const { baseline, validation } = result;
  const measure = "accuracy" in result ? "accuracy" : "error";
  const subject = state === "succeeded" ? "Its model" : "Its result so far";
  const listed = [
    [`${result.split === "train" ? "Training" : "Test"} ${measure}`, score(result)],
    "exact_match" in result && ["Exact match", percent(result.exact_match)],
    baseline && [`Baseline, ${baseline.name}`, score(baseline)],
    validation && [`Validation ${measure}`, score(validation)],
    (run.kind === "halting" || result.halted_fraction > 0) && [
      "Mean halting time",
      number(result.halt_time_mean),
    ],
    result.evaluations_mean > 0 && ["Field evaluations", number(result.evaluations_mean)],
    ...Object.entries((!result.standard_errors && result.field_parameters) || {}).map(
      ([name, value]) => [
        `Fitted ${name}`,
        typeof value === "number" ? number(value) : plain(value),
      ],
    ),
    ...Object.entries(result.metrics ?? {}).map(([name, value]) => [name, number(value)]),
  ];
  return h(
    "section.card.evaluation",
    {},
    h(
      "h3",
      {},
      `${subject} is that of step ${count(result.step)}`,
      validation && h("span.faint", {}, ", the best in validation"),
    ),
    h("dl.facts", {}, listed.filter(Boolean).map(fact)),
  );
}

function factsOf({ id, run, ...job }, left) {
  const took =
    job.finished_at &&
    job.started_at &&
    (new Date(job.finished_at) - new Date(job.started_at)) / 1000;
  const upload = job.config.data.path?.match(/^upload:(\w+)$/)?.[1];
  const start = job.config.train.init_from?.match(/^job:(\w+)$/)?.[1];
  return [
    run && [
      job.state === "succeeded" ? "Steps" : "Latest step",
      job.result?.converged
        ? `${count(job.step)}, converged`
        : `${count(job.step)} / ${count(run.total_steps)}`,
    ],
    left !== undefined && ["Time left", duration(left)],
    took && [job.attempt > 1 ? "Took, with its pauses" : "Took", duration(took)],
    run && [
      "Trained on",
      `${run.data.name}, ${counted(run.data.train_samples, SAMPLES[run.kind] ?? "row")}`,
      upload && `#/data/${upload}`,
    ],
    run && ["Parameters", `${count(run.parameters)} on ${run.device}`],
    start && ["Fine-tunes", start.slice(0, 6), `#/jobs/${start}`],
    ["Submitted", moment(job.created_at)],
    ["Id", id],
    job.sweep && ["Sweep", job.sweep.slice(0, 6), `#/sweeps/${job.sweep}`],
  ].filter(Boolean);
}
