(function (id, patterns) {
  const root = document.getElementById(id);
  const prompt = root.querySelector("select");
  let drawn = 0;

  function draw() {
    const { tokens, attention } = patterns[prompt.selectedIndex];
    const holder = document.createElement("div");
    holder.id = id + "-" + drawn++;
    holder.style.maxWidth = 220 + 26 * tokens.length + "px";
    root.querySelector(".rr-pattern").replaceChildren(holder);
    CircuitsVis.render(holder.id, CircuitsVis.AttentionPattern, { tokens, attention, positiveColor: "#2166ac" });
  }

  root.addEventListener("change", draw);
  // After Back, a browser restores the choice later than this script runs, and fires no change.
  addEventListener("pageshow", () => setTimeout(draw));
  draw();
})
