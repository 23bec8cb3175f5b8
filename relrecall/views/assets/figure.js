(function (id, layouts, config) {
  const holder = document.getElementById(id);
  let shown, replaced;

  // Gives a signed heat map other values, and a title that plotly shows as typed.
  function replace({ data, layout }, { title, values, high }) {
    const lines = title.match(new RegExp(`.{1,${Math.floor((holder.clientWidth - 20) / 8.4)}}(?: |$)|\\S+`, "g"));
    const taller = 20 * (lines.length - layout.title.text.split("<br>").length);
    layout.title.text = lines.map(line => line.replace(/[&<>$%]/g, sign => `&#${sign.charCodeAt(0)};`)).join("<br>");
    layout.margin.t += taller;
    layout.height += taller;
    Object.assign(layout.coloraxis, { cmin: -high, cmax: high });
    data[0].z = values;
    config.toImageButtonOptions.filename = title.toLowerCase().match(/[\p{L}\p{N}]+/gu).join("_");
  }

  function draw() {
    const [, given] = layouts.find(([least]) => holder.clientWidth >= least);
    if (given === shown) return;
    const figure = structuredClone((shown = given));
    if (replaced) replace(figure, replaced);
    holder.style.height = (figure.layout.height ?? 450) + "px";
    Plotly.newPlot(holder, { ...figure, config });
  }

  holder.addEventListener("rr-values", ({ detail }) => {
    [replaced, shown] = [detail, undefined];
    draw();
  });
  draw();
  new ResizeObserver(draw).observe(holder);
})
