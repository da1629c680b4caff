// How far each visited page was scrolled, so that Back and a reload return to the same place.
// The browser cannot do it: a page is empty until the server has answered.

const SETTLING = 2000; // Milliseconds that a page's other parts get, once it is long enough.
const INPUTS = ["wheel", "touchstart", "keydown", "pointerdown"];

history.scrollRestoration = "manual";

// `root` is the page, which is still empty. Its place is saved just before it is taken down.
export function keepPlace(root, signal) {
  if (!history.state) history.replaceState({ visit: Math.random() }, "");
  const key = `haltode-place-${history.state.visit}`;
  const wanted = Number(sessionStorage.getItem(key));
  let hasArrived = false;

  const growth = new ResizeObserver(() => {
    scrollTo(0, wanted);
    if (hasArrived || scrollY < wanted - 1) return;
    hasArrived = true;
    setTimeout(() => growth.disconnect(), SETTLING);
  });

  function takeOver() {
    hasArrived = true;
    growth.disconnect();
  }

  function save() {
    if (hasArrived) sessionStorage.setItem(key, scrollY);
    growth.disconnect();
  }

  scrollTo(0, 0);
  if (wanted) growth.observe(root);
  else hasArrived = true;
  for (const name of INPUTS) addEventListener(name, takeOver, { signal, passive: true });
  addEventListener("pagehide", save, { signal });
  signal.addEventListener("abort", save);
}
