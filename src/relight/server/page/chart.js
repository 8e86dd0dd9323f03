// A small line chart of the last minutes, with a dashed line at each incident.

import { element, number, shape } from "./dom.js";

const SHORTEST_SPAN = 30;

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find((step) => step * unit >= value);
}

// `series` maps a key of the samples to its unit. Ages are in seconds.
export function chart(title, series, samples, incidentAges) {
  const keys = Object.keys(series);
  const span = Math.max(SHORTEST_SPAN, samples[0]?.age ?? 0);
  const top = roundedUp(Math.max(1, ...samples.flatMap((sample) => keys.map((key) => sample[key]))));
  const x = (age) => 100 * (1 - age / span);
  const plot = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  for (const age of incidentAges.filter((each) => each <= span)) {
    plot.append(shape("line", { x1: x(age), x2: x(age), y1: 0, y2: 100 }));
  }
  const latest = keys.map((key, index) => {
    const points = samples.map((sample) => `${x(sample.age)},${100 * (1 - sample[key] / top)}`).join(" ");
    plot.append(shape("polyline", { points, class: `series-${index}` }));
    return element("span", `series-${index}`, element("b", "", number(samples.at(-1)?.[key] ?? 0)), series[key]);
  });
  const percent = series[keys[0]].startsWith("%") ? "%" : "";
  const scale = [`last ${Math.round(span)} s`, `0 to ${number(top)}${percent}`].map((text) => element("span", "", text));
  return element("div", "card chart", element("h2", "", title), element("p", "", ...latest), plot, element("p", "faint", ...scale));
}
