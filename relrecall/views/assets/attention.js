(function (id, { patterns, axes }) {
  const root = document.getElementById(id);
  const prompt = root.querySelector("select");
  let [drawn, chosen] = [0, 0];

  function draw() {
    const { tokens, attention } = patterns[prompt.selectedIndex];
    const holder = document.createElement("div");
    holder.id = id + "-" + drawn++;
    holder.style.maxWidth = 220 + 26 * tokens.length + "px";
    root.querySelector(".rr-pattern").replaceChildren(holder);
    CircuitsVis.render(holder.id, CircuitsVis.AttentionPattern, { tokens, attention, positiveColor: "#2166ac" });
  }

  function offer() {
    const { title, tokens: names, attention: values } = patterns[chosen];
    window.RelrecallPictures?.heatMap(root.closest(".rr-item"), { ...axes, title, names, values, low: 0, high: 1 });
  }

  function update() {
    if (chosen === prompt.selectedIndex) return;
    chosen = prompt.selectedIndex;
    draw();
    offer();
  }

  root.addEventListener("change", update);
  addEventListener("DOMContentLoaded", offer); // so that the first prompt is drawn as the others are
  // After Back, a browser restores the choice later than this script runs, and fires no change.
  addEventListener("pageshow", () => setTimeout(update));
  draw();
})
