// The charts over the whole run: step time, loss and the rank heat map.

/** `points` holds the least, median and greatest value of each range in `steps`. */
function lineChart(section, steps, points, { colour, unit, fromZero }) {
  const known = points.flat().filter((value) => value !== null);
  const [least, most] = [fromZero ? 0 : Math.min(...known), Math.max(...known)];
  const margin = (most - least) * 0.08 || Math.abs(most) * 0.08 || 1;
  const [low, high] = [fromZero ? 0 : least - margin, most + margin];
  const [first, last] = [steps[0][0] - 0.5, steps[steps.length - 1][1] + 0.5];
  const x = (step) => plot.left + ((step - first) / (last - first)) * plot.width;
  const y = (value) => 6 + ((high - value) / (high - low)) * (plot.bottom - 6);
  const middle = (index) => x((steps[index][0] + steps[index][1]) / 2);

  function paint() {
    const { pen } = plot;
    for (const value of ticks(low, high, 5)) {
      plot.box(RULE, plot.left, Math.round(y(value)), plot.width, 1);
      plot.labelLeft(formatted(value, 6) + unit, y(value));
    }
    for (const step of ticks(first, last, plot.width / 70, 1)) plot.labelBelow(formatted(step), x(step));
    pen.beginPath();
    points.forEach(([bottom, median, top], index) => {
      if (median === null) return;
      const [from, to] = [x(steps[index][0] - 0.5), x(steps[index][1] + 0.5)];
      plot.box(`${colour}55`, from, y(top), to - from, y(bottom) - y(top));
      // A gap stays a gap; the round cap makes a dot of a point between two gaps.
      if (!index || points[index - 1][1] === null) pen.moveTo(middle(index) - 0.5, y(median));
      pen.lineTo(middle(index), y(median));
    });
    Object.assign(pen, { strokeStyle: colour, lineWidth: points.length > 1 ? 1.8 : 6, lineCap: "round", lineJoin: "round" });
    pen.stroke();
  }

  function describe(at) {
    if (at < plot.left) return undefined;
    const distances = steps.map((_, index) => Math.abs(middle(index) - at));
    const index = distances.indexOf(Math.min(...distances));
    if (points[index][1] === null) return [stepsText(steps[index]), "no finite value"];
    const [bottom, median, top] = points[index].map((value) => formatted(value, 5) + unit);
    return [stepsText(steps[index]), bottom === top ? median : `median ${median}, from ${bottom} to ${top}`];
  }

  const plot = new Plot(section.querySelector("canvas"), { height: 170, left: 64, paint, describe });
}

const HEAT_RAMP = [[253, 247, 234], [253, 214, 140], [240, 120, 60], [160, 25, 45]];

function heatColour(share) {
  const place = clamp(share, 0, 1) * (HEAT_RAMP.length - 1);
  const below = Math.min(Math.floor(place), HEAT_RAMP.length - 2);
  const mixed = HEAT_RAMP[below].map((from, part) => from + (HEAT_RAMP[below + 1][part] - from) * (place - below));
  return `rgb(${mixed.map(Math.round)})`;
}

function heatMap(section, heat) {
  const choice = section.querySelector("select");
  const rowHeight = clamp(Math.floor(400 / heat.groups.length), 3, 24);
  const lines = () => heat.figures[choice.selectedIndex].lines;
  const edge = (column) => plot.left + Math.round((column * plot.width) / heat.steps.length);

  function paint() {
    // Tied to the step's length, so that noise stays pale and one spike does not wash out the rest.
    const worst = Math.max(...lines().map((line) => Math.max(...line.ms) - line.usual_ms));
    const full = (heat.step_ms ? clamp(worst, 0.05 * heat.step_ms, 0.25 * heat.step_ms) : worst) || 1;
    section.querySelector("output").textContent = `0 to ${formatted(full, 2)} ms above the stage's median`;
    let labelledAt = -Infinity;
    lines().forEach((line, row) => {
      const [{ stage }, y] = [heat.groups[row], row * rowHeight];
      const startsStage = stage !== heat.groups[row - 1]?.stage;
      const gap = startsStage || rowHeight > 8 ? 1 : 0;
      line.ms.forEach((ms, column) => {
        const colour = ms === null ? "#c5cad3" : heatColour((ms - line.usual_ms) / full);
        plot.box(colour, edge(column), y + gap, edge(column + 1) - edge(column) - 1, rowHeight - gap);
      });
      if (rowHeight >= 12 && !heat.pooled) {
        plot.labelLeft(`Stage ${stage}, rank ${line.rank[0]}`, y + rowHeight / 2 + 1);
      } else if (startsStage && y - labelledAt >= 12) {
        plot.labelLeft(`Stage ${stage}`, (labelledAt = y) + 7);
      }
    });
    const every = Math.ceil((heat.steps.length * 90) / plot.width);
    for (let column = 0; column < heat.steps.length; column += every) {
      plot.labelBelow(formatted(heat.steps[column][0]), (edge(column) + edge(column + 1)) / 2);
    }
  }

  function describe(x, y) {
    const [row, column] = [y / rowHeight, ((x - plot.left) * heat.steps.length) / plot.width].map(Math.floor);
    const line = lines()[row];
    if (!line || !heat.steps[column]) return undefined;
    const [{ stage, ranks }, rank, ms] = [heat.groups[row], line.rank[column], line.ms[column]];
    return [
      `Rank ${rank}, stage ${stage}${heat.hosts[rank] && `, on ${heat.hosts[rank]}`}`,
      ranks > 1 && `the slowest of ${ranks} ranks in this row`,
      stepsText(heat.steps[column]),
      ms === null ? "no record" : `${formatted(ms)} ms a step; the stage's median is ${formatted(line.usual_ms)} ms`,
    ];
  }

  const height = heat.groups.length * rowHeight + AXIS_HEIGHT;
  const plot = new Plot(section.querySelector("canvas"), { height, left: 124, paint, describe });
  section.querySelector(".ramp").style.background =
    `linear-gradient(to right, ${HEAT_RAMP.map((colour) => `rgb(${colour})`)})`;
  choice.addEventListener("change", () => plot.draw());
}

for (const [key, look] of [
  ["step_ms", { colour: "#2f6fde", unit: " ms", fromZero: true }],
  ["loss", { colour: "#7a4fd1", unit: "", fromZero: false }],
]) {
  if (DATA.history?.[key]) lineChart(document.getElementById(key), DATA.history.steps, DATA.history[key], look);
}
if (DATA.heat) heatMap(document.getElementById("heat"), DATA.heat);
