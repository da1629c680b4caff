// What a page remembers of its visitor's choices. They are in the address, so that Back, a reload
// and a copied link all keep them.

export const pageAddress = () => location.hash.split("?")[0] || "#/";
export const choices = () => new URLSearchParams(location.hash.split("?")[1]);
export const chosen = (name) => choices().getAll(name);

export function choose(name, values) {
  const all = choices();
  all.delete(name);
  for (const value of values) if (value) all.append(name, value);
  history.replaceState(history.state, "", pageAddress() + (all.size ? `?${all}` : ""));
}

// Ties an input or a select to the choice of this name.
export function remembered(name, control, changed) {
  control.value = chosen(name)[0] ?? "";
  if (control.selectedIndex < 0) control.selectedIndex = 0;
  control.oninput = () => changed(choose(name, [control.value]));
  return control;
}
