// The editor's unsent text, and the text that it replaced. The tab keeps both for each source.

export class Draft {
  text = null;
  replaced = null;
  isUntouched = false; // Nothing has been typed since the text was replaced.
  #key;

  constructor(source) {
    this.#key = source ? `haltode-draft-${source}` : "haltode-draft";
    this.text = sessionStorage.getItem(this.#key);
    Object.assign(this, JSON.parse(sessionStorage.getItem(`${this.#key}-undo`)));
  }

  edit(text) {
    this.text = text;
    this.isUntouched = false;
    this.#save();
  }

  // Several replacements in a row count as one, so that leafing through configs loses no work.
  replace(text) {
    if (!this.isUntouched) this.replaced = this.text;
    this.text = text;
    this.isUntouched = true;
    this.#save();
  }

  // The two texts change places, so undoing loses neither.
  undo() {
    const earlier = this.replaced;
    this.replaced = this.text;
    this.edit(earlier);
  }

  discard() {
    sessionStorage.removeItem(this.#key);
    sessionStorage.removeItem(`${this.#key}-undo`);
  }

  #save() {
    sessionStorage.setItem(this.#key, this.text);
    const { replaced, isUntouched } = this;
    sessionStorage.setItem(`${this.#key}-undo`, JSON.stringify({ replaced, isUntouched }));
  }
}
