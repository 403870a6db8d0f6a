//! The order in which the model asks for its weights. It only decides which pages go first.

use crate::plan::Plan;

pub(super) struct UseOrder {
    /// For each parameter, how many others were asked for before it since the last step.
    rank: Vec<Option<usize>>,
    used: usize,
}

impl UseOrder {
    pub fn new(parameters: usize) -> Self {
        Self {
            rank: vec![None; parameters],
            used: 0,
        }
    }

    pub fn note_use(&mut self, parameter: usize) {
        if self.rank[parameter].is_none() {
            self.rank[parameter] = Some(self.used);
            self.used += 1;
        }
    }

    /// The pages with a parameter that `is_updated`: first as they were used, then as planned.
    pub fn pages(&self, plan: &Plan, is_updated: impl Fn(usize) -> bool) -> Vec<usize> {
        let parameters = |page| {
            plan.segments_in(page)
                .iter()
                .map(|segment| segment.parameter)
        };
        let mut pages: Vec<usize> = (0..plan.pages.len())
            .filter(|&page| parameters(page).any(&is_updated))
            .collect();
        pages.sort_by_cached_key(|&page| {
            parameters(page)
                .filter_map(|p| self.rank[p])
                .min()
                .unwrap_or(usize::MAX)
        });
        pages
    }
}
