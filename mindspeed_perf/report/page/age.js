"use strict";

// A page that `watch` no longer writes must not pass for the job's present state.
const STALE_S = 300;

function showAge() {
  const age = document.getElementById("age");
  const seconds = Math.max(0, Math.round((Date.now() - Date.parse(age.querySelector("time").textContent)) / 1000));
  const ago = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  const warning = seconds > STALE_S ? " This page is out of date: is mindspeed-perf watch still running?" : "";
  age.classList.toggle("stale", seconds > STALE_S);
  age.querySelector("span").textContent = `, ${ago} ago.${warning}`;
}

showAge();
setInterval(showAge, 1000);
