// The page that takes a file, and lists those sent earlier.

import { early, post, remove } from "./api.js";
import { action, fill, h, heading, moment } from "./dom.js";
import { dropZone } from "./files.js";
import { link, list } from "./lists.js";

const BYTES = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const uploadName = (upload) => upload.name ?? "A file without a name";

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes) / 3));
  return `${BYTES.format(bytes / 1000 ** power)} ${["bytes", "kB", "MB", "GB"][power]}`;
}

export async function uploadsPage(root, signal) {
  const note = h("p.note.bad");

  async function send(file) {
    const query = new URLSearchParams({ name: file.name.slice(0, 200) });
    const made = await post(`datasets?${query}`, file);
    if (!signal.aborted) location.hash = `#/data/${made.id}`;
  }

  const cells = (upload, note, refresh) => {
    const question = `Delete ${uploadName(upload)}? Models that were trained on it are kept.`;
    const deletion = async () => {
      if (!confirm(question)) return;
      await remove(`datasets/${upload.id}`);
      await early(refresh);
    };
    return [
      ["td.name", 0, () => link("data", upload.id, uploadName(upload))],
      ["td.path", 0, () => h("code", {}, upload.path)],
      ["td", 0, () => size(upload.bytes)],
      ["td.wide.faint", 0, () => moment(upload.created_at)],
      ["td", 0, () => action("Delete", note, deletion, "button.danger")],
    ];
  };
  const [head, empty] = [["File", "Path in a config", "Size", ["Sent"], ""], "There are none."];
  const { element, running } = list(
    { path: "datasets", query: () => ({}), size: 50, head, cells, empty },
    signal,
  );
  document.title = "Data · haltode";
  fill(
    root,
    h("h1", {}, "Your data"),
    dropZone("Drop a CSV, Excel, Parquet or NPZ file here, or click to choose one", note, send),
    note,
    heading("Earlier uploads"),
    element,
  );
  await running;
}
