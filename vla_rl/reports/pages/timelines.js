// Keeps each scene's videos, images, cursors and readings at one point in time: a number of executed actions.
for (const scene of document.querySelectorAll(".scene:has(.transport)")) {
  const all = (selector) => [...scene.querySelectorAll(selector)];
  const steps = Number(scene.dataset.steps);
  const [button, slider, clock] = all(".transport > *");
  const videos = all("video").map((video) => ({
    video,
    fps: Number(video.dataset.fps),
    frames: video.dataset.frames.split(",").map(Number),
  }));
  const longest = videos.toSorted((a, b) => b.frames.at(-1) - a.frames.at(-1))[0];
  const cameras = all(".input").map((figure) => [figure.querySelector("output"), [...figure.querySelectorAll("img")]]);
  const readings = all("[data-readings]").map((output) => [output, JSON.parse(output.dataset.readings)]);
  const cursors = all(".cursor");
  let playing = false;

  const show = (step) => {
    slider.value = step;
    clock.value = `action ${step} of ${steps}`;
    for (const [caption, images] of cameras) {
      const current = images.findLast((image) => Number(image.dataset.from) <= step);
      for (const image of images) image.hidden = image !== current;
      caption.value = `, at ${current.dataset.from}`;
    }
    for (const cursor of cursors) for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${(100 * step) / steps}%`);
    for (const [output, points] of readings) {
      output.value = step > points.at(-1)[0] + 1 ? "–" : (points.findLast(([at]) => at <= step)?.[1] ?? "–");
    }
  };

  const seek = (step) => {
    playing = false;
    button.textContent = "Play";
    for (const { video, fps, frames } of videos) {
      video.pause();
      video.currentTime = (frames.findLastIndex((at) => at <= step) + 0.5) / fps;
    }
    show(step);
  };

  const follow = () => {
    if (!playing) return;
    const frame = Math.floor(longest.video.currentTime * longest.fps);
    if (frame >= longest.frames.length - 1) return seek(steps);
    show(longest.frames[frame]);
    requestAnimationFrame(follow);
  };

  button.onclick = () => {
    const step = Number(slider.value);
    if (playing) return seek(step);
    seek(step === steps ? 0 : step);
    playing = true;
    button.textContent = "Pause";
    for (const { video } of videos) video.play().catch(() => {}); // a pause may come before it has started
    follow();
  };
  slider.oninput = () => seek(Number(slider.value));
  for (const plot of all(".plot > svg")) {
    plot.onpointerdown = plot.onpointermove = (event) => {
      const { left, width } = plot.getBoundingClientRect();
      if (event.buttons) seek(Math.min(Math.max(Math.round((steps * (event.clientX - left)) / width), 0), steps));
    };
  }
  for (const episode of all(".episode")) {
    episode.querySelector("input").onchange = ({ target }) => {
      for (const part of all(`.curve [data-track="${episode.dataset.track}"]`)) part.classList.toggle("off", !target.checked);
    };
  }

  for (const { video } of videos) video.controls = false;
  button.disabled = !longest;
  slider.parentElement.hidden = false;
  show(0);
}
