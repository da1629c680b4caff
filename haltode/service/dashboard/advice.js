// The server words its advice for programs, the command line and configs. Where the dashboard has a
// control for the same thing, its pages name that instead.

const LISTS = { job: "Jobs", sweep: "Jobs", dataset: "Data" };
const ROLES = { targets: "Target", time: "Time", series: "Series", inputs: "Input" };

const EVERYWHERE = [
  [/GET \/v1\/(job|sweep|dataset)s lists them/g, (_, kind) => `The ${LISTS[kind]} page lists them`],
  [/^The body is empty\..*curl.*/, "The file is empty. Choose another."],
  [
    /Send the file with `haltode upload` and give the path that it prints/g,
    "Drop the file on the Data page and give the path that is shown there",
  ],
];

// These are for a file that is being read with no config in view, whose columns have roles.
const OF_A_FILE = [
  [/\bset data\.series to (it|that column)/g, "give $1 the role “Series”"],
  [/\bname (the column .*?) in data\.series/g, "give $1 the role “Series”"],
  [/\b([Ll])ist (it|them) in data\.ignore/g, "$1eave $2 out"],
  [/\bdata\.ignore\b/g, "the role “Leave out”"],
  [/\bdata\.(targets|time|series|inputs)\b/g, (_, key) => `the role “${ROLES[key]}”`],
];

const reworded = (text, rules) => rules.reduce((own, rule) => own.replace(...rule), text);

export const aboutAFile = (text) => reworded(text, OF_A_FILE);

// `problem` is one of a refusal's. Its `field` is dropped if only a program would know it.
export function inPageWords(problem, isAboutAFile) {
  const msg = reworded(problem.msg, EVERYWHERE);
  return isAboutAFile ? { msg: aboutAFile(msg) } : { ...problem, msg };
}
