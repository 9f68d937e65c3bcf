//! Predicts the next tensors from those touched so far.
//!
//! Loaders take whole layers, and within a layer whole experts. They move between layers in the file's order or by
//! number, either way, or at random. Guesses run ahead by a share of what has been touched, so a loader that
//! stops early wastes little.

use std::collections::{BTreeMap, BTreeSet};

use super::slices::Share;
use super::units::{Layer, Unit};
use super::{Fetch, MIB, PlannedShard, Planner, Priority, slices};

/// Bounds the work for one touch.
const MAX_WALK: usize = 2048;
/// How many units ahead of a loader that touches only first pages those pages are fetched.
const FIRST_PAGES_AHEAD: usize = 24;
/// Changes of direction that show that there is no order.
const SCATTER: u32 = 5;
/// Neighbouring units touched in a row that show that no expert is being skipped.
const DENSE_RUN: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct UnitIndex {
    pub shard: usize,
    pub unit: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Order {
    #[default]
    File,
    FileReversed,
    /// By layer number, in steps of this.
    Number(i64),
}

#[derive(Default)]
struct LayerState {
    places: Vec<UnitIndex>,
    touched: bool,
    experts: BTreeSet<u32>,
}

#[derive(Default)]
pub(super) struct Forecast {
    layers: BTreeMap<Layer, LayerState>,
    order: Order,
    pub touched_bytes: u64,
    /// The units touched so far, oldest first.
    pub touches: Vec<UnitIndex>,
    /// Where the last new layer, or tensor outside any layer, was entered.
    last_entry: Option<UnitIndex>,
    /// The last layers entered, the latest first.
    recent_layers: [Option<Layer>; 4],
    last_step: i64,
    went_forward: bool,
    reversals: u32,
    dense_run: u32,
    all_experts: BTreeSet<u32>,
    /// Whether earlier layers fail to predict the experts. Set when a layer mostly differs from the one before, until
    /// two agree again.
    experts_vary: bool,
}

impl Forecast {
    pub fn learn(&mut self, shard: usize, units: &[Unit]) {
        for (unit, layer) in units.iter().enumerate().filter_map(|(index, unit)| Some((index, unit.layer?))) {
            self.layers.entry(layer).or_default().places.push(UnitIndex { shard, unit });
        }
    }

    fn expects(&self, unit: &Unit) -> bool {
        self.verdict_on(unit).unwrap_or(false)
    }

    /// Like `expects`, but with no earlier layer to go by, a run of adjacent touches also predicts an expert. Use it
    /// only for units ahead of the run, since a rank that reads its share of the experts makes such a run too.
    fn expects_ahead(&self, unit: &Unit) -> bool {
        self.verdict_on(unit).unwrap_or(self.dense_run >= DENSE_RUN)
    }

    /// An expert is expected where the layers before the current one agree on it. `None` if there are none.
    fn verdict_on(&self, unit: &Unit) -> Option<bool> {
        let Some(expert) = unit.expert else { return Some(true) };
        let experts_of = |layer: &Option<Layer>| Some(&self.layers.get(&(*layer)?)?.experts).filter(|e| !e.is_empty());
        let mut earlier = self.recent_layers[1..].iter().filter_map(experts_of).peekable();
        if experts_of(&unit.layer).is_some_and(|own| own.contains(&expert)) {
            return Some(true);
        }
        earlier.peek()?;
        Some(!self.experts_vary && earlier.all(|e| e.contains(&expert)))
    }

    fn compare_experts(&mut self) {
        let [current, previous] = [0, 1].map(|age| Some(&self.layers.get(&self.recent_layers[age]?)?.experts));
        self.experts_vary = current.zip(previous).is_some_and(|(current, previous)| {
            !previous.is_empty()
                && (current.intersection(previous).count() * 2 < current.len()
                    || self.experts_vary && current != previous)
        });
    }

    /// The units after `from` in `order`.
    fn walk<'a>(
        &'a self,
        shards: &'a [PlannedShard],
        from: UnitIndex,
        order: Order,
    ) -> Box<dyn Iterator<Item = UnitIndex> + 'a> {
        let places = move |shard: usize| (0..shards[shard].units.len()).map(move |unit| UnitIndex { shard, unit });
        match (order, self.recent_layers[0]) {
            (Order::Number(step), Some(layer)) => {
                let numbers = (1..).map_while(move |n| u32::try_from(i64::from(layer.number) + n * step).ok());
                let layers = numbers.map_while(move |number| self.layers.get(&Layer { number, ..layer }));
                Box::new(layers.flat_map(|layer| layer.places.iter().copied()))
            }
            (Order::FileReversed, _) => Box::new((0..from.unit).rev().map(move |unit| UnitIndex { unit, ..from })),
            _ => {
                let rest = (from.unit + 1..shards[from.shard].units.len()).map(move |unit| UnitIndex { unit, ..from });
                Box::new(rest.chain((from.shard + 1..shards.len()).flat_map(places)))
            }
        }
    }
}

/// `by_jump` says that the loader came to the unit directly, and not by reading on from the one before.
pub(super) fn touch(planner: &mut Planner, place: UnitIndex, by_jump: bool) {
    if planner.unit(place).touched {
        return;
    }
    let previous = planner.forecast.touches.last().copied();
    planner.forecast.touches.push(place);
    if let Some(previous) = previous {
        slices::note_departure(planner, previous);
    }
    let is_adjacent = previous.is_some_and(|last| last.shard == place.shard && last.unit.abs_diff(place.unit) == 1);
    planner.forecast.dense_run = if is_adjacent { planner.forecast.dense_run + 1 } else { 0 };
    let Unit { layer, expert, .. } = *planner.unit(place);
    let is_entry = layer.is_none_or(|layer| planner.forecast.layers.get(&layer).is_some_and(|state| !state.touched));
    if is_entry {
        note_entry(planner, place, previous);
    }
    let unit = &mut planner.shards[place.shard].units[place.unit];
    (unit.touched, unit.requested) = (true, true);
    slices::count_as_touched(planner, place);
    slices::ask_for(planner, place, Priority::Soon);

    if let Some(state) = layer.and_then(|layer| planner.forecast.layers.get_mut(&layer)) {
        state.touched = true;
        if is_entry | expert.is_some_and(|expert| state.experts.insert(expert)) {
            let siblings = state.places.clone();
            planner.forecast.compare_experts();
            request(
                planner,
                siblings.into_iter().filter(|&sibling| planner.forecast.expects(planner.unit(sibling))).collect(),
            );
        }
    }
    let is_new_expert = expert.is_some_and(|expert| planner.forecast.all_experts.insert(expert));
    if planner.forecast.reversals >= SCATTER && (is_new_expert || is_entry) {
        request_scattered(planner, place.shard);
    }
    look_ahead(planner, place);
    let is_barely_read = |last: UnitIndex| planner.unit(last).bytes_read < planner.unit(last).size() / 8;
    if by_jump && previous.is_some_and(is_barely_read) {
        request_first_pages(planner, place);
    }
}

/// `load_file` and `from_pretrained` touch every tensor's first page before they read any tensor. If each touch waited
/// for a round trip, the reading would start only when the download is nearly over.
fn request_first_pages(planner: &mut Planner, from: UnitIndex) {
    let ahead = planner.forecast.walk(&planner.shards, from, planner.forecast.order).take(FIRST_PAGES_AHEAD);
    let is_expected =
        |place: &UnitIndex| planner.shards[place.shard].opened && planner.forecast.expects_ahead(planner.unit(*place));
    for place in ahead.filter(is_expected).collect::<Vec<_>>() {
        let unit = &mut planner.shards[place.shard].units[place.unit];
        if !unit.touched && !std::mem::replace(&mut unit.is_first_page_requested, true) {
            // The kernel reads around the page of a fault.
            let (start, around) = (unit.bytes.start, planner.readahead_span / 2);
            let bytes = start.saturating_sub(around)..start + around;
            planner.plan.push(Fetch { shard: place.shard, bytes, priority: Priority::Urgent });
        }
    }
}

/// Works out which order explains the loader's arrival at a new layer.
fn note_entry(planner: &mut Planner, place: UnitIndex, previous: Option<UnitIndex>) {
    let (forecast, unit) = (&planner.forecast, planner.unit(place));
    let is_fresh = |next: &UnitIndex| {
        let next = planner.unit(*next);
        next.layer.map_or(!next.touched, |layer| !forecast.layers[&layer].touched)
    };
    let leads_here = |order| {
        let next = previous.and_then(|last| forecast.walk(&planner.shards, last, order).take(MAX_WALK).find(is_fresh));
        next.is_some_and(|next| next == place || unit.layer.is_some() && planner.unit(next).layer == unit.layer)
    };
    let layers = unit.layer.zip(forecast.recent_layers[0]).filter(|(new, old)| new.family == old.family);
    let step = layers.map(|(new, old)| i64::from(new.number) - i64::from(old.number));
    let by_number = step.filter(|&step| step.abs() == 1 || step == forecast.last_step).map(Order::Number);
    let order = by_number.or_else(|| [Order::File, Order::FileReversed].into_iter().find(|&order| leads_here(order)));
    let (layer, was_guessed) = (unit.layer, unit.requested);

    let forecast = &mut planner.forecast;
    forecast.order = order.unwrap_or(forecast.order);
    forecast.last_step = step.unwrap_or(0);
    if let Some(last) = forecast.last_entry.replace(place).filter(|_| !was_guessed) {
        forecast.reversals += u32::from(std::mem::replace(&mut forecast.went_forward, place > last) != (place > last));
    }
    if layer.is_some() {
        forecast.recent_layers.rotate_right(1);
        forecast.recent_layers[0] = layer;
    }
}

pub(super) fn look_ahead(planner: &mut Planner, from: UnitIndex) {
    let touched = planner.forecast.touched_bytes;
    let mut budget = (touched / 5).max((2 * touched).min(planner.rate / 9)).min(2 * planner.rate).max(2 * MIB);
    let ahead = planner.forecast.walk(&planner.shards, from, planner.forecast.order).take(MAX_WALK);
    let mut chosen = Vec::new();
    for place in
        ahead.filter(|&place| !planner.unit(place).touched && planner.forecast.expects_ahead(planner.unit(place)))
    {
        let unit = planner.unit(place);
        let cost = planner.slices.cost_of(unit);
        if cost > 2 * budget {
            if !unit.requested && budget > 0 && planner.slices.share_of(unit) == Share::Whole {
                let bytes = unit.bytes.start..unit.bytes.start + budget;
                planner.plan.push(Fetch { shard: place.shard, bytes, priority: Priority::Guess });
            }
            break;
        }
        budget = budget.saturating_sub(cost);
        chosen.push(place);
    }
    request(planner, chosen);
}

/// With no order to follow, everything in the file is expected, but for experts that nobody has asked for.
fn request_scattered(planner: &mut Planner, shard: usize) {
    let units = planner.shards[shard].units.iter().enumerate();
    let wanted =
        units.filter(|(_, unit)| unit.expert.is_none_or(|expert| planner.forecast.all_experts.contains(&expert)));
    request(planner, wanted.filter(|(_, unit)| !unit.requested).map(|(unit, _)| UnitIndex { shard, unit }).collect());
    if planner.slices.are_all_whole() && planner.shards[shard].units.iter().all(|unit| unit.requested) {
        planner.take_whole(shard);
    }
}

fn request(planner: &mut Planner, places: Vec<UnitIndex>) {
    for place in places {
        if !std::mem::replace(&mut planner.shards[place.shard].units[place.unit].requested, true) {
            slices::ask_for(planner, place, Priority::Guess);
        }
    }
}
