//! Ids on the device, which only a kernel can search for collisions.

use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::Collisions;

use super::ids::{HostIds, IdTable};
use super::request::Request;
use crate::exec::program::Program;

#[derive(Clone)]
pub struct Search {
    tables: [IdTable; 2],
    limits: [u32; 2],
    pairs: u32,
    takes_sources: bool,
    padding_id: i32,
}

impl Search {
    /// There is none if the host has seen enough. If `is_same_memory`, no source may be written.
    pub fn new(
        request: &Request,
        listed: &HostIds,
        limits: [u32; 2],
        is_same_memory: bool,
    ) -> Option<Self> {
        let is_needed = listed[1].is_none() || is_same_memory && listed[0].is_none();
        is_needed.then(|| Self {
            tables: [0, 1].map(|side| IdTable::new(&request.ids[side], listed[side].clone())),
            limits,
            pairs: request.ids[0].len() as u32,
            takes_sources: is_same_memory,
            padding_id: request.padding_id.map_or(-1, |id| id as i32),
        })
    }

    pub fn add_to(&self, program: &mut Program) {
        let tables = self.tables.each_ref().map(|table| table.add_to(program));
        let entries = self.pairs << u32::from(self.takes_sources);
        program.collisions = Some(Collisions {
            cells: Table::own(program.add_address()),
            ids: tables.map(|(table, _)| table),
            id_bytes: tables.map(|(_, id_bytes)| id_bytes),
            limits: self.limits,
            pairs: self.pairs,
            entries,
            padding_id: self.padding_id,
            cell_bits: Collisions::cell_bits_for(entries),
        });
    }
}
